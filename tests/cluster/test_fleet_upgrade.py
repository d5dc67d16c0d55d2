"""The operator upgrades the driver of three real nodes, under a Deployment with a budget."""

import json
import platform

import pytest

from tests.support import booted

from .harness import kubectl, wait_until
from .harness.agent import GPULET
from .harness.api import Watch
from .harness.chart import Release
from .harness.commands import get_object
from .harness.node import without_first_node
from .harness.pod import pod_manifest

pytestmark = pytest.mark.timeout(400)

STATE_DIR = "/var/lib/gpulet"
OLD, NEW = "595.91.07", "600.12.01"
REPLICAS = 3
POLICY = {
    "apiVersion": "nvidia.com/v1",
    "kind": "ClusterPolicy",
    "metadata": {"name": "fleet"},
    "spec": {
        "driver": {
            "repository": "lab.test",
            "image": "driver",
            "version": OLD,
            "upgradePolicy": {"autoUpgrade": True, "maxParallelUpgrades": 1},
        }
    },
}


@pytest.fixture
def nodes(cluster, add_nodes):
    """They have GPUs and no driver, and run the chart with its operator."""
    nodes = add_nodes(3)
    system = platform.freedesktop_os_release()
    for node in nodes:
        booted(node.path(STATE_DIR), "t4x4").remove_driver()
        for version in (OLD, NEW):
            image = f"lab.test/driver:{version}-{system['ID']}{system['VERSION_ID']}"
            node.run("load-driver", image, version, GPULET, STATE_DIR)
    values = {"hostPaths": {"stateDir": STATE_DIR}, "operator": {"enabled": True}}
    release = Release(simulate="t4x4", **values)
    try:
        with without_first_node(), release:
            yield nodes
    finally:
        kubectl("delete", "--ignore-not-found", "deployment/work", "poddisruptionbudget/work")
        kubectl("delete", "--ignore-not-found", "crd/clusterpolicies.nvidia.com")
        release.kubectl("delete", "daemonsets", "-l", "app.kubernetes.io/component=nvidia-driver")
        release.kubectl(
            "delete", "--ignore-not-found", "configmap/gpulet-policy", "lease/gpulet-operator"
        )


def deployment():
    labels = {"app": "work"}
    template = {"metadata": {"labels": labels}, "spec": pod_manifest(gpus=1)["spec"]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "work"},
        "spec": {"replicas": REPLICAS, "selector": {"matchLabels": labels}, "template": template},
    }


def test_nodes_get_a_new_driver_one_at_a_time_and_no_pod_fails(cluster, nodes):
    def driver_of(node):
        labels = node["metadata"]["labels"]
        if "nvidia.com/gpu-driver-upgrade-state" not in labels or node["spec"].get("unschedulable"):
            return None
        return labels.get("nvidia.com/cuda.driver-version.full")

    def ready_replicas():
        return get_object("deployment", "work")["status"].get("readyReplicas")

    def note_cordons(node):
        cordoned[node["metadata"]["name"]] = node["spec"].get("unschedulable", False)
        cordon_counts.add(sum(cordoned.values()))

    kubectl("wait", "--for=condition=Established", "crd/clusterpolicies.nvidia.com")
    cluster.create(POLICY)
    kubectl("wait", "--for=condition=Ready", "clusterpolicy/fleet", "--timeout=55s")
    cluster.create(deployment())
    wait_until("the Deployment is ready", lambda: ready_replicas() == REPLICAS)
    kubectl("create", "poddisruptionbudget", "work", "--selector=app=work", "--max-unavailable=1")

    cordoned, cordon_counts, refusals = {}, set(), set()
    with (
        Watch("/api/v1/nodes", note_cordons) as watch,
        Watch("/api/v1/pods", lambda pod: refusals.add(pod["status"].get("reason"))),
    ):
        change = json.dumps({"spec": {"driver": {"version": NEW}}})
        kubectl("patch", "clusterpolicy/fleet", "--type=merge", f"--patch={change}")
        wait_until(
            "every node is back with the new driver",
            lambda: [driver_of(each) for each in watch.objects().values()].count(NEW) == len(nodes),
            explain=lambda: get_object("clusterpolicy", "fleet")["status"],
            timeout_seconds=180,
        )
        wait_until("the Deployment is ready again", lambda: ready_replicas() == REPLICAS)

    assert cordon_counts == {0, 1}
    assert refusals == {None}
    for node in nodes:
        log = node.path("/run/nvidia/stand-in.log").read_text()
        assert log == f"{OLD} loaded\n{OLD} unloaded\n{NEW} loaded\n"
