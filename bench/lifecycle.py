"""How soon the kubelet has a true list of devices after something happens."""

import random
import time
from collections.abc import AsyncIterator, Callable

from bench.contest import Contender, contest
from bench.figure import Figure
from bench.topologies import nvswitch
from gpulet.demo.rig import Rig
from gpulet.model.hardware import MAX_GPUS

ROUNDS = 11
# The targets for a start and for a kubelet's restart, by the number of GPUs.
TARGETS_MS = {8: (400, 50), MAX_GPUS: (None, None)}
RESTARTS = {
    "process start to devices listed": Contender.restart,
    "kubelet restart to devices listed": Contender.restart_kubelet,
}


async def milliseconds_until(rig: Rig, healthy: int, action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    await rig.kubelet.until(lambda: len(rig.kubelet.healthy()) == healthy, 60)
    return (time.perf_counter() - started) * 1000


async def measure(chance: random.Random) -> AsyncIterator[Figure]:
    for count, targets in TARGETS_MS.items():
        async with contest(nvswitch(chance, count), peer=None) as [agent]:
            for (name, timed), target in zip(RESTARTS.items(), targets, strict=True):
                samples = [await timed(agent) for _ in range(ROUNDS)]
                yield Figure(f"{name}, {count} GPUs", samples, "ms", target)
