"""Pods that come and go, one admission at a time as in the kubelet."""

import asyncio
import contextlib
import time

import grpc

from gpulet.kubelet.rpc import CallFailed
from gpulet.kubelet.stand_in import Unschedulable
from tests.soak.invariants import check_owners, opened_by
from tests.soak.world import Violation

LIFETIMES = [*[0.3] * 8, 1, 1, 3, 10, 25]
LISTING_SECONDS = 3


class Churn:
    def __init__(self, world, random):
        self._world, self._kubelet, self._random = world, world.kubelet, random
        self._ends, self._opened, self._stories = {}, {}, {}

    async def run_until(self, is_over):
        """Each round takes every free device, so that one offered by mistake does not go unseen."""
        while not is_over():
            await asyncio.sleep(self._random.uniform(0, 0.1))
            self.end_pods(before=time.monotonic())
            for resource in sorted(self._kubelet.channels):
                with contextlib.suppress(Unschedulable):
                    while self._kubelet.knows_its_pods:
                        await self.admit(resource, self._random.choice([1, 1, 1, 2]))

    def end_pods(self, before):
        for pod in [pod for pod, end in self._ends.items() if end < before]:
            del self._kubelet.pods[pod], self._ends[pod], self._opened[pod], self._stories[pod]

    async def admit(self, resource, count):
        world = self._world
        pod, registered_at = f"pod-{world.counts['pods']}", self._kubelet.registered_at[resource]
        try:
            admission = await self._kubelet.admit(pod, count, resource)
        # A channel that is closed under a call cancels it, and the next step finds none.
        except (CallFailed, KeyError, grpc.aio.UsageError, asyncio.CancelledError) as error:
            if asyncio.current_task().cancelling():
                raise
            if world.killed_at < registered_at and not await self._was_withdrawn(resource):
                raise Violation(f"an admission to {resource} failed: {error!r}") from error
            world.counts["admissions cut short by a kill or a withdrawal"] += 1
            return
        world.counts["pods"] += 1
        self._ends[pod] = time.monotonic() + self._random.choice(LIFETIMES)
        self._opened[pod] = opened_by(admission.reply)
        self._stories[pod] = world.timed(f"{pod} got {resource}: {admission.device_ids}")
        if not self._opened[pod]:
            raise Violation(f"the reply for {pod} has no GPU's device node")
        check_owners(world, self._opened)

    @property
    def live_pods(self):
        return list(self._stories.values())

    async def _was_withdrawn(self, resource):
        """The listing that takes an ID away can cross with the kubelet's request for it."""
        asked = set(self._kubelet.last_asked)

        def is_gone():
            listing = self._kubelet.devices.get(resource)
            return listing is not None and not asked <= {device.ID for device in listing}

        with contextlib.suppress(TimeoutError):
            await self._kubelet.until(is_gone, LISTING_SECONDS)
        return is_gone()
