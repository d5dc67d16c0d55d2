"""How soon the kubelet hears of a fault, with everything on."""

import asyncio
import random
from collections.abc import AsyncIterator
from functools import partial

from bench.figure import Figure
from bench.full_node import GPUS, full_node
from bench.lifecycle import milliseconds_until
from bench.topologies import nvswitch
from gpulet.demo.rig import Rig
from gpulet.model.hardware import MAX_GPUS
from gpulet.sim.state import Fault

ROUNDS = 3
# A fault sets off a poll. The next comes just after that, and so waits for the longest.
PAUSE_SECONDS = 0.5
# What befalls as many GPUs at once, and the seconds in which all must be withdrawn.
SILENT_FAULTS = {
    "silent loss": ([Fault.LOST], 10),
    "hang": ([Fault.HANG], 30),
    "loss behind a hang": ([Fault.HANG, Fault.LOST], 10),
}


def inject(rig: Rig, faults: list[Fault]) -> None:
    for gpu, fault in zip(rig.kubelet.healthy(), faults, strict=False):
        rig.node.inject(gpu, fault)


async def measure(chance: random.Random) -> AsyncIterator[Figure]:
    for count, profile in ((GPUS, "h100x8"), (MAX_GPUS, nvswitch(chance, MAX_GPUS))):
        async with full_node(count, profile=profile) as (rig, _):
            xids = [partial(rig.node.raise_xid, str(gpu), 79) for gpu in range(GPUS)]
            samples = [
                await milliseconds_until(rig, count - 1 - earlier, xid)
                for earlier, xid in enumerate(xids)
            ]
        yield Figure(f"fatal XID to kubelet told, {count} GPUs", samples, "ms", 100)

    for name, (faults, target) in SILENT_FAULTS.items():
        async with full_node() as (rig, _):
            samples = []
            for _ in range(ROUNDS):
                await asyncio.sleep(PAUSE_SECONDS)
                left = len(rig.kubelet.healthy()) - len(faults)
                taken = await milliseconds_until(rig, left, partial(inject, rig, faults))
                samples.append(taken / 1000)
        yield Figure(f"{name} to kubelet told", samples, "s", target)
