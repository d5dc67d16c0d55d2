"""What a scrape of /metrics takes, from connecting to the last byte."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator

from bench.figure import Figure
from bench.nodes import serving

SCRAPES = 300
TARGET_MS = 5
# Replicas of each of 8 GPUs, pods, and replicas that each pod holds.
SHAPES = {
    "8 GPUs, 8 pods": (None, 8, 1),
    "8 GPUs, 100 pods holding 8,000 replicas": (1000, 100, 80),
}


def scrape(address: tuple[str, int]) -> bytes:
    with socket.create_connection(address) as connection, connection.makefile("rb") as answer:
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        return answer.read()


def milliseconds(address: tuple[str, int]) -> float:
    start = time.perf_counter()
    scrape(address)
    return (time.perf_counter() - start) * 1000


async def measure() -> AsyncIterator[Figure]:
    for name, (replicas, pods, each) in SHAPES.items():
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = free.getsockname()
        resources = [{"name": "gpu", "replicas": replicas}]
        config = replicas and {"sharing": {"timeSlicing": {"resources": resources}}}
        flags = ["--address={}:{}".format(*address), "--shared-devices-allocation-policy=packed"]
        async with serving("h100x8", *flags, config=config) as rig:
            for pod in range(pods):
                await rig.kubelet.admit(f"pod-{pod}", each)
            awaited = (b"DCGM_FI_PROF_DRAM_ACTIVE", f'pod="pod-{pods - 1}"'.encode())
            async with asyncio.timeout(30):
                while not all(map(scrape(address).__contains__, awaited)):
                    await asyncio.sleep(0.1)
            samples = [await asyncio.to_thread(milliseconds, address) for _ in range(SCRAPES)]
        yield Figure(f"scrape of {name}", samples, "ms", TARGET_MS)
