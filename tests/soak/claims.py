"""ResourceClaims that come and go, as the scheduler and the kubelet handle them."""

import asyncio
import contextlib
import itertools
import math
import time
from typing import NamedTuple

from gpulet.kubelet.api import dra_pb2
from gpulet.kubelet.rpc import CallFailed
from gpulet.system.files import file_revision
from gpulet.system.sockets import is_listening
from tests.dra.stand_ins import DRIVER, DraNode
from tests.soak.invariants import add_owner, forgotten_fault, opened_by
from tests.soak.world import Violation

LIFETIMES = [0.3, 0.3, 1, 1, 3, 10]


class Allocated(NamedTuple):
    claim: dra_pb2.Claim
    at: float
    end: float


class Claims:
    """A claim that cannot be prepared only makes its pod wait, so during a storm that may be."""

    def __init__(self, world, random):
        self._world, self._api, self._random = world, world.api_server, random
        self._node = DraNode(world.rig, world.api_server)
        self._names = (f"claim-{number}" for number in itertools.count())
        self._allocated = {}
        """By device."""

    async def register_plugins(self):
        """Each new socket, and after each start of the kubelet the one that is there."""
        registered = None
        while True:
            sockets = (self._node.socket, self._world.kubelet.socket)
            revisions = list(map(file_revision, sockets))
            if revisions != registered and all(revisions) and is_listening(self._node.socket):
                with contextlib.suppress(CallFailed):
                    await self._node.register()
                    registered = revisions
            await asyncio.sleep(0.2)

    async def run_until(self, is_over):
        """Each round takes every device in the slices. In the end no claim is left."""
        while not is_over():
            await asyncio.sleep(self._random.uniform(0.1, 0.3))
            await self._end_claims(by=time.monotonic())
            for device in sorted(self._api.devices() | self._allocated):
                with contextlib.suppress(CallFailed):
                    await self._prepare(device, self._random.choice(LIFETIMES))
        await self.end_all()

    async def take(self, devices):
        """Why one of them cannot be had, if so."""
        errors = [await self._prepare(device, math.inf) for device in devices]
        return next(filter(None, errors), None)

    async def end_all(self):
        await self._world.until(lambda: self._end_claims(by=math.inf), "every claim to end", 30)

    async def _prepare(self, device, lifetime):
        """Returns the error."""
        world, now = self._world, time.monotonic()
        if device not in self._allocated:
            claim = self._api.allocate(next(self._names), device)
            self._allocated[device] = Allocated(claim, now, now + lifetime)
        claim, allocated_at, end = self._allocated[device]
        if claim.name in world.owners or end < now:
            return None
        (result,) = await self._node.prepare(claim)
        if result.error:
            return result.error
        if self._node.spec(claim) is None:
            if world.rebooted_at > now:
                return "a reboot took its spec"
            raise Violation(f"{claim.name} was prepared, but has no CDI spec")
        world.counts["claims"] += 1
        add_owner(world, claim.name, DRIVER, [device], nodes := self._node.nodes(claim))
        gpus = map(world.gpu_by_minor.get, opened_by(nodes))
        if text := forgotten_fault(world, gpus, allocated_at):
            raise Violation(f"{claim.name} was prepared: {text}")
        return None

    async def _end_claims(self, by):
        """Whether none is left."""
        for device, (claim, _, end) in list(self._allocated.items()):
            if end <= by:
                self._world.owners.pop(claim.name, None)
                # The stand-in asserts that there is no error. The kubelet tries again.
                with contextlib.suppress(CallFailed, AssertionError):
                    await self._node.unprepare(claim)
                    self._api.delete_claim(claim)
                    del self._allocated[device]
        return not self._allocated
