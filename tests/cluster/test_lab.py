"""What the other tests take for granted about the lab."""

import os

from .harness import GLIBC_IMAGES


def test_node_runs_the_chosen_versions(cluster):
    node = cluster.node()["status"]["nodeInfo"]

    runtime = node["containerRuntimeVersion"]
    assert runtime.startswith(f"containerd://{os.environ['LAB_CONTAINERD']}.")
    assert node["kubeletVersion"].startswith("v1.34.")


def test_images_have_a_working_loader_and_no_driver(cluster):
    pods = [cluster.create_pod(image=image) for image in GLIBC_IMAGES]

    for pod in pods:
        pod.wait_until_running()
        results = pod.load_libraries("libm.so.6", "libcuda.so.1")
        assert results["libm.so.6"] == "loaded"
        assert "No such file" in results["libcuda.so.1"]
