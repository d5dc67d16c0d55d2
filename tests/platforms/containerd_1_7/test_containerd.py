"""What differs on containerd 1.7. lab/platforms/test also runs some of tests/cluster on it.

The lab turns CDI and NRI on. In a stock 1.7 both are off.
"""

import pytest

from tests.cluster.harness.runtime import CONTAINERD_CONFIG, _restart_containerd


@pytest.fixture
def stock_containerd(cluster):
    config = CONTAINERD_CONFIG.read_text()
    switches = ("enable_cdi = true", "disable = false")
    _restart_containerd("\n".join(line for line in config.splitlines() if line not in switches))
    yield
    _restart_containerd(config)


def test_the_runtime_is_1_7(cluster):
    runtime = cluster.node()["status"]["nodeInfo"]["containerRuntimeVersion"]
    assert runtime.startswith("containerd://1.7.")


def test_a_pod_gets_its_gpu_with_neither_cdi_nor_nri(stock_containerd, cluster, agent):
    pod = cluster.run_pod(image="alma-9", gpus=2)
    assert len(pod.gpu_nodes()) == 2
    assert pod.load_libraries("libcuda.so.1") == {"libcuda.so.1": "loaded, CUDA 13000"}
    assert not agent.status()["nri"].startswith("connected")


def test_doctor_names_the_switch_when_a_cdi_strategy_gives_no_gpu(
    stock_containerd, cluster, start_agent
):
    agent = start_agent("--device-list-strategy=cdi-cri")
    cluster.wait_for_gpus(8)
    assert not cluster.run_pod(gpus=1).gpu_nodes()
    assert "enable_cdi is not set" in agent.cli("doctor", allowed_statuses=(0, 1))
