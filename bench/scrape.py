"""What a scrape of /metrics takes, from connecting to the last byte, with everything on."""

import asyncio
import time
from collections.abc import AsyncIterator

from bench.figure import Figure
from bench.full_node import Address, full_node, scrape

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


async def measure() -> AsyncIterator[Figure]:
    for name, (replicas, pods, each) in SHAPES.items():
        resources = [{"name": "gpu", "replicas": replicas}]
        config = replicas and {"sharing": {"timeSlicing": {"resources": resources}}}
        async with full_node(pods, each, config) as (_, address):
            samples = [await asyncio.to_thread(milliseconds, address) for _ in range(SCRAPES)]
        yield Figure(f"scrape of {name}", samples, "ms", TARGET_MS)
