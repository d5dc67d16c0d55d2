"""What the agent and its worker cost at rest, with everything on."""

import asyncio
import random
import re
import time
from collections.abc import AsyncIterator
from pathlib import Path

from bench.figure import Figure
from bench.full_node import GPUS, full_node
from bench.topologies import nvswitch
from gpulet.demo.rig import Rig
from gpulet.model.hardware import MAX_GPUS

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


async def at_rest(rig: Rig) -> tuple[float, float]:
    """The MiB and the percentage of a core, of all the agent's processes."""
    await asyncio.sleep(SETTLE_SECONDS)
    processes = family(rig.agents[0].pid)
    before = sum(map(cpu_seconds, processes))
    await asyncio.sleep(IDLE_SECONDS)
    share = (sum(map(cpu_seconds, processes)) - before) / IDLE_SECONDS
    return sum(map(resident_mib, processes)), share * 100


async def measure(chance: random.Random) -> AsyncIterator[Figure]:
    largest = full_node(MAX_GPUS, profile=nvswitch(chance, MAX_GPUS))
    async with full_node() as (usual, _), largest as (large, _):
        costs = await asyncio.gather(at_rest(usual), at_rest(large))
    targets = {GPUS: (100 - NVML_MIB, 0.5), MAX_GPUS: (None, None)}
    for (count, (most_mib, most_cpu)), (mib, cpu) in zip(targets.items(), costs, strict=True):
        yield Figure(f"resident memory, {count} GPUs", [mib], "MiB", most_mib)
        yield Figure(f"idle CPU, {count} GPUs", [cpu], "% of a core", most_cpu)
