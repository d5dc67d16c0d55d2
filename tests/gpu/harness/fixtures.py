"""What is set up once for a whole run."""

import os
import shutil
from pathlib import Path

import anyio.from_thread
import msgspec
import pytest
from google.protobuf.json_format import MessageToDict

from gpulet.model.usage import READABLE_FIELDS
from tests.gpu.harness.agent import running_agent
from tests.gpu.harness.host import Host
from tests.gpu.harness.image import Image, MountError
from tests.gpu.harness.nvidia_smi import without_private_lines
from tests.gpu.harness.outcomes import not_checked
from tests.gpu.harness.report import REPORT
from tests.gpu.harness.runc import CannotStart, Runc
from tests.gpu.harness.target import Target, why_not_idle

EVIDENCE = REPORT["evidence"]


@pytest.fixture(scope="session")
def host(request):
    try:
        host = Host(Path(os.environ["GPU_TEST_SCRATCH"]))
    except (Exception, pytest.fail.Exception):
        request.session.shouldstop = "every other case would fail in the same way"
        raise
    REPORT["machine"] |= {"driverRoot": host.driver_root or "found by the agent"}
    EVIDENCE["nvidiaSmi"] = without_private_lines(host.first_query).splitlines()
    return host


@pytest.fixture(scope="session")
def portal():
    """The stand-in kubelets' event loop. In a thread, it serves on while a test runs a program."""
    with anyio.from_thread.start_blocking_portal() as portal:
        yield portal


@pytest.fixture(scope="session")
def agent(portal, host):
    """It exports every metric, and has finished validating the GPUs."""
    counters = host.scratch / "counters.csv"
    fields = [*READABLE_FIELDS, "DCGM_FI_DEV_XID_ERRORS"]
    lines = [*(f"{name}, gauge, -" for name in fields), "DCGM_FI_DRIVER_VERSION, label, -"]
    counters.write_text("\n".join(lines))
    with running_agent(portal, host, f"--collectors={counters}", "--collect-interval=500") as agent:
        try:
            agent.wait_for_validation()
            EVIDENCE["status"] = msgspec.to_builtins(agent.status(), str_keys=True)
            yield agent
        finally:
            EVIDENCE["agentLog"] = agent.log().splitlines()


@pytest.fixture(scope="session")
def target(host, agent):
    """Chosen by how the GPUs were before the run. A whole GPU comes before a MIG device."""
    obstacles = {index: why_not_idle(gpu) for index, gpu in enumerate(host.gpus)}
    targets = [
        Target(index, host.gpus[index].uuid, device.resource, device.id)
        for device in agent.status().devices
        for index in [int(device.index.partition(":")[0])]
        if not (device.withheld or obstacles[index])
    ]
    if not targets:
        reasons = (f"GPU {i}: {why or 'it is not healthy'}" for i, why in obstacles.items())
        not_checked(f"it needs an idle GPU ({'; '.join(reasons)})")
    return max(targets, key=lambda each: each.is_whole)


@pytest.fixture(scope="session")
def response(agent, target):
    response = agent.allocate(target.resource, target.device_id)
    EVIDENCE["allocateResponse"] = MessageToDict(response)
    return response


@pytest.fixture(scope="session")
def runc(host):
    if not shutil.which("runc"):
        not_checked("it needs runc; install it, or bring it with `make gpu-kit`")
    try:
        return Runc(Image(host), host.scratch)
    except (CannotStart, MountError) as error:
        not_checked(f"even a container with no GPU cannot start here: {error}")
