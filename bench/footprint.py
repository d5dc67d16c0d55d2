"""What the agent and its worker cost at rest, with everything on."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from pathlib import Path

from bench.figure import Figure
from bench.full_node import full_node

SETTLE_SECONDS = 15
# Long enough for the slowest of the agent's rounds.
IDLE_SECONDS = 60
# The target of 100 MiB leaves this much for the real NVML library, which a simulated node lacks.
NVML_MIB = 19


def family(pid: int) -> list[Path]:
    statuses = {path.parent: read(path) for path in Path("/proc").glob("[0-9]*/status")}
    return [Path(f"/proc/{pid}"), *(p for p, text in statuses.items() if f"PPid:\t{pid}\n" in text)]


def read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def resident_mib(process: Path) -> float:
    return int(re.findall(r"VmRSS:\s+(\d+)", read(process / "status"))[0]) / 1024


def cpu_seconds(process: Path) -> float:
    # The process's CPU clock, as clock_getcpuclockid(3) numbers it. It is finer than /proc's ticks.
    return time.clock_gettime(~int(process.name) << 3 | 2)


async def measure() -> AsyncIterator[Figure]:
    async with full_node() as (rig, _):
        await asyncio.sleep(SETTLE_SECONDS)
        processes = family(rig.agents[0].pid)
        before = sum(map(cpu_seconds, processes))
        await asyncio.sleep(IDLE_SECONDS)
        share = (sum(map(cpu_seconds, processes)) - before) / IDLE_SECONDS
        memory = sum(map(resident_mib, processes))
    yield Figure(f"resident memory of {len(processes)} processes", [memory], "MiB", 100 - NVML_MIB)
    yield Figure("idle CPU", [share * 100], "% of a core", 0.5)
