"""NVIDIA's config, strategies and labels on a real kubelet and API server."""

import json
from pathlib import Path

import pytest

from tests.support import shared, write_config

from .harness import kubectl, run, wait_until

CONFIG_LABEL = "nvidia.com/device-plugin.config"
HALF = "nvidia.com/half"
HALVES = shared(2, devices=[0], rename="half")


def label(cluster, change):
    kubectl("label", "node", cluster.node_name, "--overwrite", change)


def test_mig_mixed_gives_one_container_a_slice_and_a_whole_gpu(cluster, start_agent):
    start_agent("--mig-strategy=mixed", profile="a100-mig")
    cluster.wait_for_gpus(9, "nvidia.com/mig-1g.5gb")
    cluster.wait_for_gpus(2)
    pod = cluster.run_pod(gpus=1, limits={"nvidia.com/mig-3g.20gb": 1})
    assert len(pod.gpu_nodes()) == 2
    assert len(pod.exec("ls", "/dev/nvidia-caps").split()) == 2
    assert pod.exec("nvidia-smi", "-L").count("MIG 3g.20gb") == 1


def test_some_gpus_are_time_sliced_and_the_others_stay_whole(cluster, start_agent, tmp_path):
    start_agent("--config-file", write_config(tmp_path / "config", HALVES), profile="t4x4")
    cluster.wait_for_gpus(2, HALF)
    cluster.wait_for_gpus(3)
    sharers = [cluster.create_pod(limits={HALF: 1}) for _ in range(2)]
    whole = cluster.run_pod(gpus=3)
    for pod in sharers:
        pod.wait_until_running()
        assert pod.gpu_nodes() == {"nvidia0"}
    assert whole.gpu_nodes() == {"nvidia1", "nvidia2", "nvidia3"}


def test_a_label_switches_the_config_but_not_under_a_running_pod(cluster, start_agent, tmp_path):
    write_config(tmp_path / "default", "")
    write_config(tmp_path / "halves", shared(2, rename="half"))
    agent = start_agent("--config-file-srcdir", str(tmp_path), profile="t4x4")
    cluster.wait_for_gpus(4)
    holder = cluster.run_pod(gpus=1)
    nodes = holder.gpu_nodes()
    try:
        label(cluster, f"{CONFIG_LABEL}=halves")
        cluster.wait_for_gpus(6, HALF)
        cluster.wait_for_gpus(0)
        assert cluster.run_pod(limits={HALF: 6}).gpu_nodes().isdisjoint(nodes)
        holder.restart_container()
        assert holder.gpu_nodes() == nodes
        holder.delete()
        cluster.wait_for_gpus(8, HALF)

        label(cluster, f"{CONFIG_LABEL}=halfs")
        wait_until("an Event tells", lambda: "did you mean halves" in kubectl("describe", "node"))
        assert agent.status()["config"]["file"].endswith("halves")
    finally:
        label(cluster, f"{CONFIG_LABEL}-")


@pytest.mark.parametrize("strategy", ["cdi-cri", "cdi-annotations"])
def test_cdi_gives_a_pod_its_gpu(cluster, start_agent, strategy):
    if " 1.6" in run("containerd", "--version"):
        pytest.skip("containerd 1.6 has no CDI")
    start_agent("--device-list-strategy", strategy, "--gdrcopy-enabled")
    cluster.wait_for_gpus(8)
    pod = cluster.run_pod(image="alma-9", gpus=1)
    assert len(pod.gpu_nodes()) == 1 and "gdrdrv" in pod.device_nodes()
    assert pod.load_libraries("libcuda.so.1") == {"libcuda.so.1": "loaded, CUDA 13000"}


def test_an_envvar_config_gives_a_wsl2_pod_its_gpu_with_no_toolkit(cluster, start_agent):
    config = Path(__file__).parents[1] / "config/wsl_config.json"
    start_agent("--config-file", str(config), profile="wsl2")
    cluster.wait_for_gpus(1)
    pod = cluster.run_pod(image="debian-12", gpus=1)
    assert "dxg" in pod.device_nodes()
    assert pod.load_libraries("libcuda.so.1") == {"libcuda.so.1": "loaded, CUDA 11070"}


def test_the_node_is_labelled_and_its_startup_taint_lifted(cluster, start_agent):
    label(cluster, "nvidia.com/mig-1g.5gb.count=7")
    label(cluster, "nvidia.com/gpu.deploy.driver=true")
    kubectl("taint", "node", cluster.node_name, "gpulet.io/not-ready:NoSchedule")
    start_agent(profile="t4x4")
    wait_until("the taint is gone", lambda: "gpulet" not in json.dumps(cluster.node()["spec"]))
    assert cluster.gpus().allocatable > 0
    labels = cluster.node()["metadata"]["labels"]
    expected = {
        "nvidia.com/gpu.present": "true",
        "nvidia.com/gpu.product": "Tesla-T4",
        "nvidia.com/gpu.count": "4",
        "nvidia.com/gpu.memory": "15360",
        "nvidia.com/gpu.family": "turing",
        "nvidia.com/cuda.driver-version.full": "550.163.01",
        "nvidia.com/gpu.deploy.driver": "true",
    }
    assert expected.items() <= labels.items()
    assert "nvidia.com/mig-1g.5gb.count" not in labels
    label(cluster, "nvidia.com/gpu.deploy.driver-")
