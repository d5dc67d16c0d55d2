"""The chart with its operator, on a node that starts with GPUs and no driver."""

import json
import os
import platform
import shutil
import signal
from pathlib import Path

import pytest

from tests.support import booted, shared

from .harness import kubectl, run, wait_until
from .harness.agent import GPULET
from .harness.chart import Release
from .harness.commands import get_object

pytestmark = pytest.mark.timeout(400)

POLICY_FILE = Path(__file__).parents[1] / "operator/openshift-policy.yaml"
POLICY = "gpu-cluster-policy"
SLICE = "nvidia.com/mig-1g.6gb"
OLD, NEW = "595.91.07", "600.12.01"
DRIVER_LOG = Path("/run/nvidia/stand-in.log")
KERNEL = Path("/run/nvidia/stand-in")
READY_FILE = Path("/run/nvidia/validations/.driver-ctr-ready")
DRIVERS = "--selector=app.kubernetes.io/component=nvidia-driver"


@pytest.fixture
def release(cluster):
    release = Release(simulate="a30x2", operator={"enabled": True})
    node = booted(release.state_dir, "a30x2")
    node.set_mig("0", ["1g.6gb"] * 4)
    node.remove_driver()
    system = platform.freedesktop_os_release()
    for version in (OLD, NEW):
        image = f"nvcr.io/nvidia/driver:{version}-{system['ID']}{system['VERSION_ID']}"
        run("load-driver", image, version, GPULET, str(release.state_dir))
    DRIVER_LOG.unlink(missing_ok=True)
    # An earlier test's agent may have left the labels of its driver.
    forget_gpus(cluster)
    try:
        with release:
            yield release
    finally:
        print(release.kubectl("logs", DRIVERS, "--prefix", allowed_statuses=(0, 1)))
        print(DRIVER_LOG.exists() and DRIVER_LOG.read_text())
        print(release.kubectl("get", "events", "--field-selector=type=Warning"))
        release.kubectl("delete", "daemonsets", DRIVERS, "--cascade=orphan")
        # A driver that a pod still uses would wait to be killed.
        release.kubectl("delete", "pods", DRIVERS, "--grace-period=1")
        run("umount", "--lazy", "/run/nvidia/driver", allowed_statuses=(0, 32))
        shutil.rmtree(KERNEL, ignore_errors=True)
        release.kubectl("delete", "--ignore-not-found", "configmap", "gpulet-policy", "sliced")
        release.kubectl("delete", "--ignore-not-found", "lease/gpulet-operator")
        kubectl("delete", "--ignore-not-found", "crd/clusterpolicies.nvidia.com")
        forget_gpus(cluster)


def forget_gpus(cluster):
    metadata = cluster.node()["metadata"]
    ours = ("nvidia.com/", "gpulet.io/")
    gone = {
        part: {key: None for key in metadata.get(part, {}) if key.startswith(ours)}
        for part in ("labels", "annotations")
    }
    patch("node", cluster.node_name, {"metadata": gone, "spec": {"unschedulable": None}})


def patch(kind, name, changes):
    kubectl("patch", kind, name, "--type=merge", f"--patch={json.dumps(changes)}")


def driver_pod(release):
    (pod,) = json.loads(release.kubectl("get", "pods", DRIVERS, "--output=json"))["items"]
    return pod["metadata"]


def status():
    return get_object("clusterpolicy", POLICY).get("status", {})


def messages():
    return {each["type"]: each["message"] for each in status()["conditions"]}


def wait_until_ready():
    wait_until(
        "the policy is ready",
        lambda: status().get("state") == "ready",
        explain=status,
        timeout_seconds=60,
    )


def test_a_policy_written_for_nvidias_operator_runs_a_pod_and_upgrades_its_driver(cluster, release):
    def labels():
        return cluster.node()["metadata"]["labels"]

    kubectl("wait", "--for=condition=Established", "crd/clusterpolicies.nvidia.com")
    kubectl("apply", f"--filename={POLICY_FILE}")
    wait_until_ready()
    assert "ACCEPT_NVIDIA_VISIBLE_DEVICES_AS_VOLUME_MOUNTS" in messages()["Consistent"]
    assert "dcgm.enabled" in messages()["Honoured"]
    cluster.wait_for_gpus(4, SLICE)
    pod = cluster.run_pod(image="debian-12", limits={SLICE: 1})
    assert pod.load_libraries("libcuda.so.1")["libcuda.so.1"].startswith("loaded")
    agent = release.ready_pod()
    # The stand-in driver can see who has NVML open, so its log below means something.
    assert release.kubectl("exec", f"pod/{driver_pod(release)['name']}", "--", "nvml-users")

    release.kubectl("create", "configmap", "sliced", f"--from-literal=all={json.dumps(shared(3))}")
    plugin = {"config": {"name": "sliced", "default": "all"}}
    patch("clusterpolicy", POLICY, {"spec": {"devicePlugin": plugin}})
    cluster.wait_for_gpus(3)

    budget = "--selector=keep=me", "--min-available=1"
    kubectl("label", "pod", pod.name, "keep=me")
    kubectl("create", "poddisruptionbudget", "keep", *budget)
    upgrades = {"autoUpgrade": True, "podDeletion": {"force": True}}
    patch(
        "clusterpolicy", POLICY, {"spec": {"driver": {"version": NEW, "upgradePolicy": upgrades}}}
    )
    wait_until(
        "the budget has refused an eviction",
        lambda: "disruption budget" in release.kubectl("logs", "deployment/gpulet-operator"),
    )
    assert pod.container_id() and cluster.node()["spec"]["unschedulable"]
    kubectl("delete", "poddisruptionbudget", "keep")
    wait_until(
        "the upgrade is done",
        lambda: labels().get("nvidia.com/gpu-driver-upgrade-state") == "upgrade-done",
        explain=status,
        timeout_seconds=60,
    )
    wait_until_ready()
    assert DRIVER_LOG.read_text() == f"{OLD} loaded\n{OLD} unloaded\n{NEW} loaded\n"
    assert labels()["nvidia.com/cuda.driver-version.full"] == NEW
    assert not cluster.node()["spec"].get("unschedulable")
    assert pod.name not in kubectl("get", "pods")
    assert release.ready_pod() == agent
    pod = cluster.run_pod(limits={SLICE: 1})

    kubectl("delete", "clusterpolicy", POLICY)
    release.uninstall()
    wait_until("the operator has gone", lambda: not release.pods("operator"))
    assert pod.container_id()
    assert "deletionTimestamp" not in driver_pod(release)


def add_to_kernel(name, text=""):
    (KERNEL / name).parent.mkdir(parents=True, exist_ok=True)
    (KERNEL / name).write_text(text)


def test_a_driver_with_rdma_starts_and_restarts_under_a_gpu_pod(cluster, release):
    def driver_log():
        return DRIVER_LOG.read_text().splitlines() if DRIVER_LOG.exists() else []

    def wait_for_log(*lines):
        wait_until(
            "the driver has started",
            lambda: len(driver_log()) >= len(lines) and READY_FILE.exists(),
            explain=driver_log,
            timeout_seconds=60,
        )
        assert tuple(driver_log()) == lines

    def is_waiting_for_mofed():
        logs = ("logs", DRIVERS, "--container=prepare")
        return "MOFED" in release.kubectl(*logs, allowed_statuses=(0, 1))

    add_to_kernel("modules/nouveau")
    add_to_kernel("sys/bus/pci/devices/0000:3b:00.0/vendor", "0x15b3\n")
    driver = {"version": OLD, "rdma": {"enabled": True, "useHostMofed": True}}
    policy = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": POLICY}}
    policy["spec"] = {"driver": driver, "mig": {"strategy": "mixed"}}
    kubectl("wait", "--for=condition=Established", "crd/clusterpolicies.nvidia.com")
    kubectl("apply", "--filename=-", stdin=json.dumps(policy))
    wait_until("the pod waits for MOFED", is_waiting_for_mofed, timeout_seconds=60)
    assert driver_log() == []
    add_to_kernel("modules/mlx5_core")
    wait_for_log(f"{OLD} loaded")
    wait_until("the sidecar has loaded its module", (KERNEL / "modules/nvidia_peermem").exists)
    assert "GPU_DIRECT_RDMA_ENABLED: true\n" in READY_FILE.read_text()
    cluster.wait_for_gpus(4, SLICE)
    pod = cluster.run_pod(limits={SLICE: 1})
    container = pod.container_id()

    READY_FILE.unlink()
    os.kill(int(Path("/run/nvidia/nvidia-driver.pid").read_text()), signal.SIGKILL)
    wait_for_log(f"{OLD} loaded", "found an earlier root", f"{OLD} kept")

    # The old pod cannot unload the driver, and is killed with its root still mounted.
    DRIVER_LOG.unlink()
    release.kubectl("delete", "pods", DRIVERS, "--grace-period=3")
    wait_for_log(f"{OLD} was in use", f"{OLD} kept")
    wait_until_ready()
    assert pod.container_id() == container
