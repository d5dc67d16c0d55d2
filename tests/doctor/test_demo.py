from tests.support import gpulet


def test_the_demo_ends_with_a_pending_pod_explained():
    ending = gpulet("demo").stdout.rpartition("\n== ")[2]
    assert "ERROR pending-in-use pod/default/evaluation" in ending
    assert "default/training (4)" in ending and "1 cause found" in ending
    assert "`gpulet agent --simulate a100x8` gives a real cluster's node the same GPUs" in ending
