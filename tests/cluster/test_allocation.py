"""A pod gets the GPUs that it asks the kubelet for, and no others."""

import pytest

from .harness import GpuCounts

ALL_BY_VARIABLE = {
    "image": {"image": "visible-devices-all"},
    "pod spec": {"image": "debian-12", "env": {"NVIDIA_VISIBLE_DEVICES": "all"}},
}


def test_pod_that_asks_for_one_gpu_gets_one_with_its_driver(cluster, agent):
    assert cluster.gpus() == GpuCounts(allocatable=8, capacity=8)

    pod = cluster.run_pod(image="debian-12", gpus=1)

    assert len(pod.gpu_nodes()) == 1
    assert pod.device_nodes() >= {"nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}
    assert pod.load_libraries("libcuda.so.1", "libnvidia-ml.so.1") == {
        "libcuda.so.1": "loaded, CUDA 13000",
        "libnvidia-ml.so.1": "loaded",
    }


def test_pods_divide_the_node_without_overlap(cluster, agent):
    pods = {gpus: cluster.create_pod(gpus=gpus) for gpus in (1, 3, 4)}

    seen = set()
    for gpus, pod in pods.items():
        pod.wait_until_running()
        nodes = pod.gpu_nodes()
        assert len(nodes) == gpus
        seen |= nodes
    assert len(seen) == 8


@pytest.mark.parametrize("set_by", ALL_BY_VARIABLE)
def test_visible_devices_variable_grants_nothing(cluster, agent, set_by):
    without_request = cluster.create_pod(**ALL_BY_VARIABLE[set_by])
    with_request = cluster.run_pod(**ALL_BY_VARIABLE[set_by], gpus=1)
    without_request.wait_until_running()

    assert not [name for name in without_request.device_nodes() if name.startswith("nvidia")]
    assert "No such file" in without_request.load_libraries("libcuda.so.1")["libcuda.so.1"]
    assert len(with_request.gpu_nodes()) == 1


def test_kubelet_metrics_count_the_plugin_calls(cluster, start_agent):
    def count(metric):
        name = f"kubelet_device_plugin_{metric}"
        return cluster.kubelet_metric(name, resource_name="nvidia.com/gpu")

    registrations = count("registration_total")
    allocations = count("alloc_duration_seconds_count")

    start_agent()
    cluster.run_pod(gpus=1).restart_container()

    assert count("registration_total") == registrations + 1
    # The restarted container gets the stored reply.
    assert count("alloc_duration_seconds_count") == allocations + 1
