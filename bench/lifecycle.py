"""How soon the kubelet has all the devices after a restart, with the agent in a cluster."""

import random
from collections.abc import AsyncIterator

from bench.contest import Contender, contest
from bench.figure import Figure
from bench.full_node import cluster
from bench.topologies import nvswitch
from gpulet.model.hardware import MAX_GPUS

ROUNDS = 11
# The targets for a start and for a kubelet's restart, by the number of GPUs.
TARGETS_MS = {8: (400, 50), MAX_GPUS: (None, None)}
RESTARTS = {
    "process start to devices listed": Contender.restart,
    "kubelet restart to devices listed": Contender.restart_kubelet,
}


async def measure(chance: random.Random) -> AsyncIterator[Figure]:
    for count, targets in TARGETS_MS.items():
        with cluster() as (_, env):
            async with contest(nvswitch(chance, count), peer=None, env=env) as [agent]:
                for (name, timed), target in zip(RESTARTS.items(), targets, strict=True):
                    samples = [await timed(agent) for _ in range(ROUNDS)]
                    yield Figure(f"{name}, {count} GPUs", samples, "ms", target)
