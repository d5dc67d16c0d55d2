"""A container with one MPS share of four is held to a quarter of the GPU."""

import contextlib
import json
import os
import shutil
import signal
import subprocess

import pytest

from tests.gpu.harness.agent import running_agent
from tests.gpu.harness.image import mount, unmount
from tests.gpu.harness.outcomes import not_applicable
from tests.gpu.harness.report import REPORT
from tests.gpu.harness.target import PROGRAMS, cuda_output
from tests.support import shared, write_config

SHARES = 4
RESOURCE = "nvidia.com/gpu.shared"
CONTROL, SERVER = "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"


@contextlib.contextmanager
def control_daemon(host, root, uuid):
    """The driver's own, with no limits. `gpulet mps` would change the GPU's compute mode."""
    pipe, log, shm = root / RESOURCE / "pipe", root / RESOURCE / "log", root / "shm"
    for folder in (pipe, log, shm):
        folder.mkdir(parents=True)
    env = {
        "CUDA_VISIBLE_DEVICES": uuid,
        "CUDA_MPS_PIPE_DIRECTORY": str(pipe),
        "CUDA_MPS_LOG_DIRECTORY": str(log),
    }
    mount("--bind", "/dev/shm", shm)  # The server and its clients must share this memory.
    with (log / "output.log").open("w") as output:
        daemon = subprocess.Popen(
            [CONTROL, "-f"],
            env=host.environment | env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield
    finally:
        host.run(CONTROL, env=env, stdin="quit -t 3\n", seconds=5)
        with contextlib.suppress(subprocess.TimeoutExpired):
            daemon.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(daemon.pid, signal.SIGKILL)
        unmount(shm)
        REPORT["evidence"]["mpsLogs"] = {
            path.name: path.read_text(errors="replace").splitlines()[-40:]
            for path in log.glob("*.log")
        }


@pytest.fixture
def share(portal, host, target):
    """The Allocate response for one share, while its daemon runs."""
    if not target.is_whole:
        not_applicable("MPS cannot share a MIG device")
    if host.gpus[target.index].text("Product Architecture") in ("Kepler", "Maxwell", "Pascal"):
        not_applicable("MPS has no limits before Volta")
    if host.gpus[target.index].number("FB Memory Usage/Total") is None:
        not_applicable("this GPU has no memory of its own to limit")
    for program in (CONTROL, SERVER):
        if not shutil.which(program, path=host.environment["PATH"]):
            not_applicable(f"this driver was installed without {program}")
    root = host.scratch / "mps"
    config = shared(SHARES, "mps", rename=RESOURCE, devices=[target.gpu_uuid])
    path = write_config(host.scratch / "mps.json", config)
    flags = (f"--config-file={path}", f"--mps-root={root}", "--validation-enabled=false")
    with control_daemon(host, root, target.gpu_uuid), running_agent(portal, host, *flags) as agent:
        ids = agent.wait_until("shares are healthy", lambda: agent.kubelet.healthy(RESOURCE))
        assert len(ids) == SHARES
        yield agent.allocate(RESOURCE, ids[0])


def test_a_share_limits_memory_and_multiprocessors(
    host, runc, target, response, share, record_property
):
    mib = int(host.gpus[target.index].number("FB Memory Usage/Total")) // SHARES

    def probe(given):
        result = runc.run(given, host.python, PROGRAMS / "limits.py", mib, seconds=45)
        return json.loads(cuda_output(result))

    limited = probe(share)
    record_property("share", limited)
    # It starts beside the MPS server, which the default compute mode allows.
    whole = probe(response)
    record_property("wholeGpu", whole)
    assert whole["getsHalfAShare"] and whole["getsMoreThanAShare"]
    assert limited["getsHalfAShare"] and not limited["getsMoreThanAShare"]
    # MPS gives multiprocessors in pairs: a quarter of an H100's 132 is 32.
    assert abs(limited["multiprocessors"] - whole["multiprocessors"] / SHARES) <= 2
