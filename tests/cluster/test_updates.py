"""The chart's agent is replaced, or is stuck, on a real node."""

import os
import signal
from pathlib import Path

import pytest

from gpulet.system.cpu_weight import weight_file

from .harness import kubectl, wait_until
from .harness.chart import Release, helm, render


def agent_pid(release):
    """The agent's pod has the node's PID namespace."""
    wanted = f"GPULET_POD_UID={release.pods()[0]['metadata']['uid']}".encode()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            is_agent = b"/usr/bin/gpulet\0agent" in (process / "cmdline").read_bytes()
            if is_agent and wanted in (process / "environ").read_bytes():
                return int(process.name)
        except OSError:
            continue
    raise AssertionError("no agent runs")


def restarts(release):
    return release.pods()[0]["status"]["containerStatuses"][0]["restartCount"]


@pytest.mark.parametrize(
    ("given", "surge", "unavailable"),
    [
        ({}, "10%", 0),
        ({"maxUnavailable": 3}, 3, 0),
        ({"maxSurge": 1}, 1, 0),
        ({"maxSurge": "100%", "maxUnavailable": 0}, "100%", 0),
        ({"maxSurge": 0}, 0, "10%"),
        ({"maxSurge": "0%", "maxUnavailable": 2}, "0%", 2),
    ],
)
def test_agents_overlap_unless_max_surge_is_zero(given, surge, unavailable):
    values = {"updateStrategy": {"rollingUpdate": given}}
    strategy = render(values)["DaemonSet/gpulet"]["spec"]["updateStrategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": surge, "maxUnavailable": unavailable}
    kubectl("apply", "--dry-run=server", "--filename=-", stdin=helm("template", values))


def test_an_update_on_the_host_s_network_overlaps(cluster):
    with Release(devicePlugin={"enableHostNetwork": True}) as release:
        old = release.ready_pod()
        cluster.wait_for_gpus(8)
        release.upgrade(podLabels={"round": "two"})
        wait_until(
            "the old agent hands over", lambda: "handing over" in release.kubectl("logs", old)
        )
        assert len(cluster.run_pod(gpus=1).gpu_nodes()) == 1
        release.kubectl(
            "rollout", "status", "daemonset/gpulet", "--timeout=90s", timeout_seconds=99
        )
        wait_until("the old pod is gone", lambda: len(release.pods()) == 1)
        assert "stopped watching" not in release.kubectl("logs", release.ready_pod())


def test_a_stuck_agent_is_ended_and_the_kubelet_goes_on(cluster):
    with Release() as release:
        release.ready_pod()
        cluster.wait_for_gpus(8)
        running, pid = cluster.run_pod(gpus=1), agent_pid(release)
        container = running.container_id()
        cgroups = Path("/proc", str(pid), "cgroup").read_text()
        file, weight = weight_file(cgroups, release.pods()[0]["metadata"]["uid"])
        assert int(Path("/sys/fs/cgroup", file).read_text()) == weight

        os.kill(pid, signal.SIGSTOP)
        cluster.create_pod(gpus=1)  # The kubelet now waits for the agent, and does nothing else.
        wait_until("the agent is ended", lambda: not Path("/proc", str(pid)).exists())

        cluster.run_pod()
        wait_until("the agent is started again", lambda: restarts(release))
        release.ready_pod()
        cluster.wait_for_node_report()
        cluster.wait_for_gpus(8)
        assert len(cluster.run_pod(gpus=1).gpu_nodes()) == 1
        assert running.container_id() == container
