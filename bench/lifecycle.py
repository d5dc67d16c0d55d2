"""How soon the kubelet has a true list of devices after something happens."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from bench.figure import Figure
from bench.nodes import serving
from gpulet.demo.rig import Rig

ROUNDS = 15
GPUS = 8


async def milliseconds_until(rig: Rig, healthy: int, action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    await rig.kubelet.until(lambda: len(rig.kubelet.healthy()) == healthy, 60)
    return (time.perf_counter() - started) * 1000


async def measure() -> AsyncIterator[Figure]:
    async with serving("h100x8") as rig:
        starts = []
        for _ in range(ROUNDS):
            await milliseconds_until(rig, 0, rig.agents[-1].terminate)
            rig.agents[-1].wait()
            starts.append(
                await milliseconds_until(rig, GPUS, lambda: rig.start_agent("--simulate", "h100x8"))
            )
        yield Figure("process start to devices listed", starts, "ms", 400)

        restarts = []
        for _ in range(ROUNDS):
            await rig.kubelet.stop()
            await asyncio.sleep(1)  # A real kubelet is away for a while.
            await rig.kubelet.start()
            restarts.append(await milliseconds_until(rig, GPUS, lambda: None))
        yield Figure("kubelet restart to devices listed", restarts, "ms", 50)
