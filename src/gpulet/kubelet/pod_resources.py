"""What the kubelet itself says about the node's devices."""

from pathlib import Path

from gpulet.kubelet import rpc
from gpulet.kubelet.api import pod_resources_pb2 as pods

DEADLINE_SECONDS = 1


async def has_healthy_devices(socket: Path, resource: str) -> bool | None:
    """True only while some plugin is connected for the resource. `None` if there is no telling."""
    try:
        async with rpc.connect(socket) as channel:
            request = pods.AllocatableResourcesRequest()
            reply = await rpc.GET_ALLOCATABLE.call(channel, request, DEADLINE_SECONDS)
    except rpc.CallFailed:
        return None
    return any(entry.resource_name == resource and entry.device_ids for entry in reply.devices)
