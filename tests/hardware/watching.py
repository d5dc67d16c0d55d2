"""Runs a monitor on a simulated node."""

import asyncio
import contextlib

from gpulet.hardware.monitor import Monitor
from gpulet.hardware.survey import Timing

QUICK = Timing(poll=0.05, open_deadline=20, gpu_deadline=1.5, first_retry=0.05, last_retry=0.1)


@contextlib.asynccontextmanager
async def watching(node, on_xid=lambda _: None):
    """Yields a function that waits for the first inventory that meets a condition."""
    inventories = Monitor(node.machine, on_xid, repair=True, timing=QUICK).inventories()

    async def until(condition=lambda _: True):
        async with asyncio.timeout(30):
            while not condition(inventory := await anext(inventories)):
                pass
        return inventory

    async with contextlib.aclosing(inventories):
        yield until
