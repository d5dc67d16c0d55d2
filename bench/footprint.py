"""What the agent and its worker cost at rest, with everything on."""

import asyncio
import random
from collections.abc import AsyncIterator

from bench.figure import Figure
from bench.full_node import GPUS, full_node
from bench.processes import cpu_seconds, resident_mib
from bench.topologies import nvswitch
from gpulet.demo.rig import Rig
from gpulet.model.hardware import MAX_GPUS

SETTLE_SECONDS = 15
# Long enough for the slowest of the agent's rounds.
IDLE_SECONDS = 60
# The target of 100 MiB leaves this much for the real NVML library, which a simulated node lacks.
NVML_MIB = 19


async def at_rest(rig: Rig) -> tuple[float, float]:
    """The MiB and the percentage of a core, of all the agent's processes."""
    await asyncio.sleep(SETTLE_SECONDS)
    agent = rig.agents[0].pid
    before = cpu_seconds(agent)
    await asyncio.sleep(IDLE_SECONDS)
    share = (cpu_seconds(agent) - before) / IDLE_SECONDS
    return resident_mib(agent), share * 100


async def measure(chance: random.Random) -> AsyncIterator[Figure]:
    largest = full_node(MAX_GPUS, profile=nvswitch(chance, MAX_GPUS))
    async with full_node() as (usual, _), largest as (large, _):
        costs = await asyncio.gather(at_rest(usual), at_rest(large))
    targets = {GPUS: (100 - NVML_MIB, 0.5), MAX_GPUS: (None, None)}
    for (count, (most_mib, most_cpu)), (mib, cpu) in zip(targets.items(), costs, strict=True):
        yield Figure(f"resident memory, {count} GPUs", [mib], "MiB", most_mib)
        yield Figure(f"idle CPU, {count} GPUs", [cpu], "% of a core", most_cpu)
