"""GetPreferredAllocation plus Allocate, over the agent's real socket."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from pathlib import Path

import grpc

from bench.figure import Figure
from bench.nodes import pcie_node, serving
from gpulet.kubelet import rpc
from gpulet.kubelet.api import device_plugin_pb2 as api
from gpulet.sim.profile import Profile

ROUNDS = 1000
# The node, how many to ask for, and the target in milliseconds.
CASES = {
    "1 of 8": ("h100x8", 1, 1.2),
    "2 of 8": ("h100x8", 2, 1.2),
    "4 of 8": ("a100x8", 4, 1.2),
    "3 of 10 on PCIe": (pcie_node([3, 2], [4, 1]), 3, 1.5),
    "4 of 16 on PCIe": (pcie_node([2, 2, 2, 2], [2, 2, 2, 2]), 4, 1.5),
    "16 of 64 on PCIe": (pcie_node(*[[4, 4, 4, 4]] * 4), 16, None),
}


# Of eight GPUs: the replicas of each, how many to ask for, and the target.
REPLICA_CASES = [(10, 1, 1.2), (80, 40, 1.5), (1000, 100, 5), (6250, 1000, None)]


async def measure() -> AsyncIterator[Figure]:
    for name, (profile, size, target) in CASES.items():
        yield Figure(f"admission, {name}", await admissions(profile, size), "ms", target)
    for replicas, size, target in REPLICA_CASES:
        config = {
            "sharing": {"timeSlicing": {"resources": [{"name": "gpu", "replicas": replicas}]}}
        }
        samples = await admissions("h100x8", size, config)
        yield Figure(f"admission, {size:,} of {replicas * 8:,} replicas", samples, "ms", target)


async def admissions(profile: str | Profile, size: int, config: object = None) -> list[float]:
    async with serving(profile, config=config) as rig:
        socket = rig.kubelet.socket.with_name(rig.kubelet.registrations[-1].endpoint)
        return await asyncio.to_thread(admit_repeatedly, socket, rig.kubelet.healthy(), size)


def admit_repeatedly(socket: Path, ids: list[str], size: int) -> list[float]:
    """Each request has a fresh free set, of at least three quarters of the devices."""
    chance = random.Random(1)
    samples = []
    with grpc.insecure_channel(rpc.target(socket)) as channel:
        prefer, allocate = (
            channel.unary_unary(
                method.path, method.request.SerializeToString, method.reply.FromString
            )
            for method in (rpc.GET_PREFERRED_ALLOCATION, rpc.ALLOCATE)
        )
        for _ in range(ROUNDS if len(ids) < 1000 else ROUNDS // 5):
            free = chance.sample(ids, chance.randint(len(ids) * 3 // 4, len(ids)))
            wish = api.PreferredAllocationRequest()
            wish.container_requests.add(available_deviceIDs=free, allocation_size=size)
            started = time.perf_counter()
            chosen = prefer(wish).container_responses[0].deviceIDs
            request = api.AllocateRequest()
            request.container_requests.add(devices_ids=chosen)
            reply = allocate(request).container_responses[0]
            samples.append((time.perf_counter() - started) * 1000)
            assert len(chosen) == size and reply.devices
    return samples
