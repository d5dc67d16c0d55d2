"""The kubelet's two calls of an admission, made with as little overhead as Python allows."""

import random
import time
from pathlib import Path

import grpc

from gpulet.demo.rig import Rig
from gpulet.kubelet import rpc
from gpulet.kubelet.api import device_plugin_pb2 as api


class Client:
    def __init__(self, socket: Path) -> None:
        self._channel = channel = grpc.insecure_channel(rpc.target(socket), rpc.CHANNEL_OPTIONS)
        channel.unary_unary(rpc.GET_OPTIONS.path)(b"")  # Connecting is no part of an admission.
        self._prefer = channel.unary_unary(rpc.GET_PREFERRED_ALLOCATION.path)
        self._allocate = channel.unary_unary(rpc.ALLOCATE.path)

    def admit(self, free: list[str], size: int) -> tuple[list[str], float]:
        """The chosen IDs, and the milliseconds that both calls took."""
        wish = api.PreferredAllocationRequest()
        wish.container_requests.add(available_deviceIDs=free, allocation_size=size)
        encoded = wish.SerializeToString()
        started = time.perf_counter()
        preference = api.PreferredAllocationResponse.FromString(self._prefer(encoded))
        chosen = preference.container_responses[0].deviceIDs
        request = api.AllocateRequest()
        request.container_requests.add(devices_ids=chosen)
        response = api.AllocateResponse.FromString(self._allocate(request.SerializeToString()))
        milliseconds = (time.perf_counter() - started) * 1000
        is_valid = len(chosen) == len(set(chosen).intersection(free)) == size
        assert is_valid, f"{len(chosen)} were chosen for {size}, or some that are not free"
        assert response.container_responses[0].envs, "the reply grants nothing"
        return list(chosen), milliseconds

    def close(self) -> None:
        self._channel.close()


def plugin_socket(rig: Rig) -> Path:
    return rig.kubelet.socket.with_name(rig.kubelet.registrations[-1].endpoint)


def free_set(chance: random.Random, ids: list[str]) -> list[str]:
    """At least three quarters of them, in any order. The more are free, the harder the choice."""
    return chance.sample(ids, chance.randint(-(-len(ids) * 3 // 4), len(ids)))
