"""What a scrape of /metrics takes, from connecting to the last byte, with everything on."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from bench.figure import Figure
from bench.full_node import Address, full_node, scrape
from bench.nodes import time_slicing
from bench.topologies import nvswitch
from gpulet.model.hardware import MAX_GPUS

SCRAPES = 300
TARGET_MS = 5
# Replicas of each of 8 GPUs, pods, and replicas that each pod holds.
SHAPES = {
    "8 GPUs, 8 pods": (None, 8, 1),
    "8 GPUs, 100 pods holding 8,000 replicas": (1000, 100, 80),
}


def milliseconds(address: Address) -> float:
    start = time.perf_counter()
    scrape(address)
    return (time.perf_counter() - start) * 1000


async def measure(chance: random.Random) -> AsyncIterator[Figure]:
    for name, (replicas, pods, each) in SHAPES.items():
        samples = await _scrapes(full_node(pods, each, time_slicing(replicas)))
        yield Figure(f"scrape of {name}", samples, "ms", TARGET_MS)
    samples = await _scrapes(full_node(MAX_GPUS, profile=nvswitch(chance, MAX_GPUS)))
    yield Figure(f"scrape of {MAX_GPUS} GPUs, {MAX_GPUS} pods", samples, "ms")


async def _scrapes(node: AbstractAsyncContextManager[tuple[object, Address]]) -> list[float]:
    async with node as (_, address):
        return [await asyncio.to_thread(milliseconds, address) for _ in range(SCRAPES)]
