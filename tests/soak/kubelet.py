"""The stand-in kubelet, with the real one's checkpoint and its slowness to forget."""

import asyncio
import contextlib
import enum
import time

import msgspec

from gpulet.kubelet.api import pod_resources_pb2
from gpulet.kubelet.checkpoint import CHECKPOINT
from gpulet.kubelet.stand_in import GPU, StandInKubelet
from gpulet.system.files import write_file


class Stall(enum.StrEnum):
    """Where an admission is held up."""

    BEFORE_ALLOCATE = "before Allocate"
    """The kubelet has chosen the devices, and still answers calls."""
    AFTER_ALLOCATE = "after Allocate"
    """The whole kubelet is frozen before it records the answer, as a starved one is."""


class CheckpointingKubelet(StandInKubelet):
    """It writes the checkpoint after each admission and each listing.

    A finished pod stays in it until an admission, or a List call and then a listing.
    """

    def __init__(self, root):
        super().__init__(root)
        self.on_listing = lambda resource: None
        self.registered_at = {}
        self.last_asked = []
        self.withdrawn = set()
        """The resource and ID of each that a listing took away since the last admission began."""
        self.unhealthy = set()
        """The same for each that a listing called unhealthy."""
        self.asked_at = 0.0
        """When Allocate was last called."""
        self.knows_its_pods = True
        """Not while it starts, before the API server has told it of them."""
        self._entries = {}
        self._next_stall = None
        self._is_stalled, self._may_go_on = asyncio.Event(), asyncio.Event()
        self._is_frozen = False

    @contextlib.contextmanager
    def stalling(self, stall):
        """Holds the next admission up until the block ends. Yields an event for its arrival."""
        self._next_stall = stall
        self._is_stalled.clear()
        self._may_go_on = may_go_on = asyncio.Event()
        try:
            yield self._is_stalled
        finally:
            self._next_stall, self._is_frozen = None, False
            may_go_on.set()

    async def admit(self, pod, count, resource=GPU):
        self._forget_finished_pods()
        self.last_asked, self.withdrawn, self.unhealthy = self.healthy(resource), set(), set()
        admission = await super().admit(pod, count, resource)
        self._entries[pod] = {
            "PodUID": f"uid-{pod}",
            "ContainerName": "main",
            "ResourceName": resource,
            "DeviceIDs": {"-1": admission.device_ids},
            "AllocResp": admission.reply.SerializeToString(),
        }
        self._write_checkpoint()
        return admission

    async def allocate(self, ids, resource=GPU):
        self.last_asked = ids
        await self._wait_if_stalled(Stall.BEFORE_ALLOCATE)
        self.asked_at = time.monotonic()
        reply = await super().allocate(ids, resource)
        await self._wait_if_stalled(Stall.AFTER_ALLOCATE)
        return reply

    async def _wait_if_stalled(self, stall):
        if self._next_stall is stall:
            self._is_frozen = stall is Stall.AFTER_ALLOCATE
            self._is_stalled.set()
            await self._may_go_on.wait()

    async def _register(self, request, context):
        self.registered_at[request.resource_name] = time.monotonic()
        return await super()._register(request, context)

    def _take_listing(self, resource, devices):
        gone = {d.ID for d in self.devices.get(resource, ())} - {d.ID for d in devices}
        self.withdrawn |= {(resource, i) for i in gone}
        self.unhealthy |= {(resource, d.ID) for d in devices if d.health != "Healthy"}
        super()._take_listing(resource, devices)
        self._write_checkpoint()
        self.on_listing(resource)

    async def _list_pods(self, *_):
        if self._is_frozen:
            await self._may_go_on.wait()
        if not self.knows_its_pods:
            return pod_resources_pb2.ListPodResourcesResponse()
        self._forget_finished_pods()
        return await super()._list_pods()

    def _forget_finished_pods(self):
        self._entries = {pod: entry for pod, entry in self._entries.items() if pod in self.pods}

    def _write_checkpoint(self):
        data = {
            "PodDeviceEntries": list(self._entries.values()) or None,
            "RegisteredDevices": {resource: self.healthy(resource) for resource in self.devices},
        }
        content = msgspec.json.encode({"Data": data, "Checksum": 0})
        write_file(self.socket.with_name(CHECKPOINT), content, durable=False)
