"""What the other tests take for granted about the lab."""

import os

from .harness import GLIBC_IMAGES, Pod
from .harness.pod import pod_manifest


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


def test_added_node_keeps_pods_in_weighted_cgroups_over_a_kubelet_restart(cluster, add_nodes):
    (node,) = add_nodes(1)
    manifest = pod_manifest(resources={"requests": {"cpu": "100m"}})
    manifest["spec"]["nodeName"] = node.name
    pod = Pod(cluster.create(manifest))
    container = pod.wait_until_running()

    node.run("lab-service", "restart", "kubelet")

    kubelet = (node.folder / "pids/kubelet").read_text().strip()
    assert ":/system\n" in node.run("cat", f"/proc/{kubelet}/cgroup")
    cgroups = node.run("find", "/sys/fs/cgroup", "-name", container)
    assert f"/kubepods/burstable/pod{pod.get()['metadata']['uid']}/" in cgroups
    assert container in node.run("ctr", "tasks", "list")
    assert node.run("hostname").strip() == node.name
