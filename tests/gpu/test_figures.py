"""Memory and start times. They go into the report, and no limit is put on them."""

import statistics
from pathlib import Path

from bench.processes import resident_mib
from tests.gpu.harness.agent import running_agent
from tests.gpu.harness.host import output_of
from tests.gpu.harness.report import REPORT
from tests.support import children_of

AGENT_STARTS = 5
CONTAINER_STARTS = 15


def median_ms(seconds):
    return round(statistics.median(seconds) * 1000, 1)


def test_agent_with_its_default_settings(portal, host, agent):
    """The first agent keeps the driver initialised, as persistence mode does on a node."""
    starts = []
    for _ in range(AGENT_STARTS - 1):
        # Stopping an agent in the middle of validation would only slow the next start.
        with running_agent(portal, host, "--validation-enabled=false") as other:
            starts.append(other.start_seconds)
    with running_agent(portal, host) as other:
        starts.append(other.start_seconds)
        other.wait_for_validation()
        other.wait_until("the check's process has ended", lambda: not has_checker(other))
        mib = resident_mib(other.process.pid)
        assert "Traceback" not in other.log()
    REPORT["figures"] |= {
        "Process start to devices listed, median, ms": median_ms(starts),
        "Resident memory of all the agent's processes, MiB": round(mib, 1),
    }


def has_checker(agent):
    commands = (Path(f"/proc/{pid}/cmdline").read_bytes() for pid in children_of(agent.process.pid))
    return any(b"gpulet.hardware.cuda.checker" in command for command in commands)


def test_container_start(runc, response):
    plain, added = [], []
    for number in range(CONTAINER_STARTS):
        # A start pays for cleaning up after the one before it, so the order alternates.
        order = (False, True) if number % 2 else (True, False)
        runs = {has_gpu: runc.run(response if has_gpu else None, "true") for has_gpu in order}
        for result in runs.values():
            assert not result.returncode, output_of(result)
        plain.append(runs[False].seconds)
        added.append(runs[True].seconds - runs[False].seconds)
    REPORT["figures"] |= {
        "Container start with no GPU, median, ms": median_ms(plain),
        "Added to a container's start by the Allocate response, median, ms": median_ms(added),
    }
