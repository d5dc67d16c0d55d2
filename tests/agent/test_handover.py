"""One agent replaces another, or is stopped or stuck, while the kubelet keeps calling."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import sys

import pytest

from gpulet.sim.catalogue import load_profile
from gpulet.store.agent_lock import LOCK_FILE, AgentLock, Flag
from gpulet.system.cpu_weight import weight_file
from tests.support import (
    booted,
    eventually,
    free_address,
    healthy,
    http_get,
    serving,
    serving_config,
    shared,
    status_when,
)

GPU, SHARED = "nvidia.com/gpu", "nvidia.com/gpu.shared"
TWO_RESOURCES = shared(2, devices=["0", "1"], rename="gpu.shared")


@contextlib.asynccontextmanager
async def pods_arriving(rig, resources=(GPU,)):
    """Fails if any admission does."""

    async def arrive():
        while True:
            for resource in resources:
                assert (await rig.kubelet.admit("pod", 1, resource)).reply.devices
                del rig.kubelet.pods["pod"]

    async with asyncio.TaskGroup() as group:
        arriving = group.create_task(arrive())
        yield
        arriving.cancel()


def start(rig, *arguments, address=None):
    """Returns the agent, with the address of its probes."""
    address = address or free_address()
    agent = rig.start_agent("--simulate", "t4x4", *arguments, env={"GPULET_HTTP_ADDRESS": address})
    agent.address = address
    return agent


async def ready(agent, summary="GPUs are healthy"):
    async def is_ready():
        code, text = await asyncio.to_thread(http_get, agent.address, "/readyz")
        return code == 200 and summary in text

    await eventually(is_ready)


async def stop(agent):
    agent.terminate()
    assert await asyncio.to_thread(agent.wait) == 0


@pytest.mark.parametrize("keeps_endpoints", [False, True], ids=["kubelet 1.34", "kubelet 1.37"])
async def test_no_admission_fails_over_two_updates(rig, keeps_endpoints):
    rig.kubelet.keeps_endpoints = keeps_endpoints
    old = await serving_config(rig, "t4x4", TWO_RESOURCES, {"gpu": 2, "gpu.shared": 4})
    async with pods_arriving(rig, (GPU, SHARED)):
        for _ in range(2):
            registrations = len(rig.kubelet.registrations)
            await ready(new := start(rig, "--config-file", str(rig.folder / "config.yaml")))
            await stop(old)
            old = new
            await eventually(lambda n=registrations: len(rig.kubelet.registrations) == n + 4)
    old.kill()
    await healthy(rig, 0)  # The kubelet still notices an agent's end.


async def test_no_admission_fails_when_an_update_is_undone(rig):
    await ready(old := start(rig))
    async with pods_arriving(rig):
        await ready(new := start(rig))
        await ready(old, "a newer agent serves")
        await stop(new)
        await ready(old)
    rig.node.raise_xid("0", 79)
    await healthy(rig, 3)


async def test_a_new_agent_that_cannot_start_costs_no_admission(rig):
    await ready(old := start(rig))
    async with pods_arriving(rig):
        new = start(rig, address="no address")
        assert await asyncio.to_thread(new.wait) == 2
        await eventually(lambda: "this one serves the node again" in rig.log())
        await ready(old)


async def test_the_old_agent_returns_when_the_new_one_is_killed(rig):
    await ready(old := start(rig))
    await ready(new := start(rig))
    await ready(old, "a newer agent serves")
    new.kill()
    await ready(old)
    await healthy(rig, 4)
    assert (await rig.kubelet.admit("pod", 1)).reply.devices


async def test_what_either_agent_stored_is_known_to_the_other(rig):
    await ready(old := start(rig))
    rig.node.raise_xid("0", 79)
    await healthy(rig, 3)
    await ready(new := start(rig), "3 of 4")
    rig.node.raise_xid("1", 79)
    await healthy(rig, 2)
    await stop(new)
    await ready(old, "2 of 4")


async def test_a_resource_that_the_new_agent_does_not_serve_is_withdrawn(rig):
    await serving_config(rig, "t4x4", TWO_RESOURCES, {"gpu": 2, "gpu.shared": 4})
    await ready(start(rig))
    await healthy(rig, 0, SHARED)
    await healthy(rig, 4)


async def test_two_agents_share_one_port_as_on_the_host_s_network(rig):
    await ready(old := start(rig))
    new = start(rig, address=old.address)
    await ready(new, "a newer agent serves")
    assert http_get(old.address, "/metrics")[0] == 503
    await stop(old)
    await ready(new)


async def test_a_deleted_lock_file_is_locked_again(rig):
    await serving(rig, "t4x4", 4)
    (rig.state_dir / LOCK_FILE).unlink()
    with contextlib.closing(AgentLock(rig.state_dir)) as lock:
        await eventually(lambda: lock.another_has(Flag.ACTIVE))


async def test_systemd_hears_once_a_kubelet_would_find_the_gpus(rig):
    await rig.kubelet.stop()
    booted(rig.state_dir, "t4x4").remove_driver()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
        systemd.bind(address := str(rig.folder / "notify"))
        rig.start_agent("--simulate", "t4x4", env={"NOTIFY_SOCKET": address})
        await status_when(rig, lambda status: "starting" not in status.summary)
        with pytest.raises(BlockingIOError):
            systemd.recv(100)
        rig.node.install_driver(load_profile("t4x4").driver)
        assert await asyncio.get_running_loop().sock_recv(systemd, 100) == b"READY=1"
    assert (await rig.status()).resources[0].healthy == 4


@pytest.mark.parametrize(
    "stall",
    ["os.kill(os.getpid(), signal.SIGSTOP)", "re.match('(a+)+b', 'a' * 99)"],
    ids=["stopped", "holding the GIL"],
)
def test_the_watchdog_ends_a_process_only_once_its_loop_stalls(stall):
    program = f"""
import asyncio, os, re, signal
from gpulet.system import watchdog
watchdog.STALL_SECONDS = 2
async def main():
    running = asyncio.create_task(watchdog.Watchdog().run())
    await asyncio.sleep(2.5)
    print("alive", flush=True)
    {stall}
asyncio.run(main())
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (-signal.SIGKILL, b"alive\n")
    assert "SIGSTOP" in stall or b"in main" in ended.stderr


UID, ID = "0d6b2c1e-7f0a-4c55-9d51-3f6a1b2c3d4e", "ab" * 32
SLICE = f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UID.replace('-', '_')}"


@pytest.mark.parametrize(
    ("cgroups", "expected"),
    [
        (f"0::/{SLICE}.slice/cri-containerd-{ID}.scope", (f"{SLICE}.slice/cpu.weight", 400)),
        (f"0::/{SLICE}.slice/crio-{ID}.scope/container", (f"{SLICE}.slice/cpu.weight", 400)),
        (
            f"5:cpuset:/other\n4:cpu,cpuacct:/kubepods/burstable/pod{UID}/{ID}\n0::/",
            (f"cpu,cpuacct/kubepods/burstable/pod{UID}/cpu.shares", 4096),
        ),
        (f"2:cpu:/k8s.io/{ID}", (f"cpu/k8s.io/{ID}/cpu.shares", 4096)),
        ("0::/", None),
        (f"0::/../../pod{UID}/{ID}", None),
        ("0::/system.slice/gpulet.service", None),
    ],
)
def test_only_the_own_pod_s_weight_is_raised(cgroups, expected):
    assert weight_file(cgroups, UID) == expected
