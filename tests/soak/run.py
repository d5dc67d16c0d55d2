"""The soak of one seed: storms of faults under pod churn, each followed by a calm."""

import argparse
import asyncio
import contextlib
import sys
import time
from random import Random

from gpulet.demo.rig import open_rig
from tests.api_server import ApiServer
from tests.soak import invariants
from tests.soak.churn import Churn
from tests.soak.disk import small_disk
from tests.soak.faults import FAULTS, fill_disk
from tests.soak.world import Violation, World

CONVERGENCE_SECONDS = 30
LOG_LINES = 60


class Soak:
    def __init__(self, world, seed, faults):
        self._world, self._faults = world, faults
        self._random = Random(seed)
        self.churn = Churn(world, Random(self._random.random()))
        self.slowest_convergence = 0.0
        self._forgotten = asyncio.Queue()
        world.kubelet.on_listing = self._look_for_forgotten_faults

    async def run(self, storms, seconds):
        await self._world.kubelet.start()
        async with asyncio.TaskGroup() as group:
            helpers = [
                group.create_task(self._world.run_agents()),
                group.create_task(self._watch()),
            ]
            await self._converge()
            for _ in range(storms):
                storm = group.create_task(self._storm(seconds))
                await self.churn.run_until(storm.done)
                self._world.note("the last fault is over")
                await self._converge()
            self._world.note("every pod ends")
            self.churn.end_pods(before=float("inf"))
            for resource, ids in (await self._converge()).items():
                await self.churn.admit(resource, len(ids))
            invariants.check_log(self._world)
            for helper in helpers:
                helper.cancel()

    async def _storm(self, seconds):
        """Every kind of fault, in an order and at times that the seed alone decides."""
        async with asyncio.TaskGroup() as group:
            for fault in self._random.sample(self._faults, len(self._faults)):
                await asyncio.sleep(self._random.uniform(0, 2 * seconds / len(self._faults)))
                group.create_task(fault(self._world, Random(self._random.random())))
                self._world.counts["faults"] += 1

    async def _converge(self):
        started = time.monotonic()
        expected = await invariants.offers_of_a_fresh_look(self._world)
        while reason := await invariants.unsettled(self._world, expected):
            if time.monotonic() - started > CONVERGENCE_SECONDS:
                raise Violation(f"no convergence in {CONVERGENCE_SECONDS} s: {reason}")
            await asyncio.sleep(0.2)
        self.slowest_convergence = max(self.slowest_convergence, time.monotonic() - started)
        return expected

    def _look_for_forgotten_faults(self):
        for text in invariants.forgotten_faults(self._world):
            self._forgotten.put_nowait(text)

    async def _watch(self):
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    raise Violation(await self._forgotten.get())
            invariants.check_log(self._world)


async def main(seed, storms, seconds, has_private_mounts):
    async with open_rig() as rig:
        disk = small_disk(rig) if has_private_mounts else contextlib.nullcontext()
        with ApiServer(rig.folder) as api_server, disk:
            world = World(rig, api_server)
            soak = Soak(world, seed, [*FAULTS, fill_disk] if has_private_mounts else FAULTS)
            try:
                await soak.run(storms, seconds)
            except ExceptionGroup as errors:
                _report_failure(seed, errors, world, soak.churn.live_pods)
                return 1
    counts = ", ".join(f"{count} {name}" for name, count in sorted(world.counts.items()))
    print(f"seed {seed} passed: {counts}; converged in {soak.slowest_convergence:.1f} s at most")
    return 0


def _report_failure(seed, error, world, live_pods):
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    print(f"seed {seed} FAILED: {error}")
    print("Steps, and the pods that were live:", *sorted(world.steps + live_pods), sep="\n  ")
    print("The end of the agent's log:", *world.rig.log().splitlines()[-LOG_LINES:], sep="\n  ")
    if not isinstance(error, Violation):
        raise error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("seed", "storms", "seconds"):
        parser.add_argument(name, type=int)
    parser.add_argument("--has-private-mounts", action="store_true")
    sys.exit(asyncio.run(main(**vars(parser.parse_args()))))
