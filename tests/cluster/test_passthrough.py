"""A node's role on a real kubelet. The pod stands for KubeVirt's launcher."""

from .harness import kubectl

LABEL, T4 = "nvidia.com/gpu.workload.config", "nvidia.com/TU104GL_TESLA_T4"


def test_a_label_gives_the_gpus_to_vms_and_takes_them_back(cluster, start_agent):
    start_agent("--workloads-enabled", profile="t4x4")
    cluster.wait_for_gpus(4)
    try:
        kubectl("label", "node", cluster.node_name, f"{LABEL}=vm-passthrough")
        cluster.wait_for_gpus(4, T4)
        cluster.wait_for_gpus(0)
        launcher = cluster.run_pod(limits={T4: 2})
        addresses = launcher.environment()["PCI_RESOURCE_NVIDIA_COM_TU104GL_TESLA_T4"].split(",")
        assert len(addresses) == 2 and all(each.startswith("0000:") for each in addresses)
        assert len(launcher.exec("ls", "/dev/vfio").split()) == 3
    finally:
        kubectl("label", "node", cluster.node_name, f"{LABEL}-")
    cluster.wait_for_gpus(0, T4)
    launcher.delete()
    cluster.wait_for_gpus(4)
