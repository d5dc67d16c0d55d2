"""Asks the pod that holds a device to go, and tells it why."""

from gpulet.cluster.node import NodeClient
from gpulet.model.cluster import Event, PodName
from gpulet.policy.holdings import Held


async def evict_holder(client: NodeClient | None, held: Held, verb: str) -> str | None:
    """`verb` is what is to be done to the GPU. Tells what stands in the way, if anything does."""
    holding = held.holding
    if client is None:
        return "the agent has no cluster credentials to evict it with"
    if not (holding.namespace and holding.pod):
        return "the kubelet does not tell its name"
    pod = PodName(holding.namespace, holding.pod)
    obstacle = await client.evict(pod, holding.pod_uid)
    message = f"evicting {held.holder} to {verb} {held.gpu_uuid}"
    for subject in (None, pod):
        text = f"{message}; waiting, as {obstacle}" if obstacle else message
        client.record(Event("GPUEviction", text, pod=subject))
    return obstacle
