"""Ties the IDs that pods hold to hardware, whichever config they were handed out under."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from gpulet.config.sections import VENDOR_PREFIX
from gpulet.model.hardware import Inventory
from gpulet.model.offers import Holding, Offer
from gpulet.policy.resources import WHOLE_PLATFORMS, gke_id

REPLICA = re.compile(r"(.*?)(?:(::|/vgpu)(\d+))?", re.DOTALL)


@dataclass(frozen=True)
class Held:
    holding: Holding
    gpu_uuid: str
    uuid: str
    """The GPU's own, or a MIG device's."""

    def overlaps(self, gpu_uuid: str, uuid: str) -> bool:
        return self.gpu_uuid == gpu_uuid and (self.uuid in (gpu_uuid, uuid) or uuid == gpu_uuid)

    @property
    def holder(self) -> str:
        holding = self.holding
        return f"pod {holding.namespace}/{holding.pod}" if holding.pod else "a pod"


def locate(holdings: Iterable[Holding], inventory: Inventory) -> list[Held]:
    """Leaves out whatever is not one of this node's GPUs or MIG devices."""
    by_uuid: dict[str, tuple[str, str]] = {}
    # Another vendor's plugin could use one of these short names for something else.
    by_short_name: dict[str, tuple[str, str]] = {}
    for gpu in reversed(inventory.gpus):
        by_uuid[gpu.uuid] = by_short_name[gke_id(gpu)] = (gpu.uuid, gpu.uuid)
        if inventory.driver and (names := WHOLE_PLATFORMS.get(inventory.driver.platform)):
            by_short_name[names[0]] = (gpu.uuid, gpu.uuid)
        for device in gpu.mig.devices if gpu.mig else ():
            by_uuid[device.uuid] = by_short_name[gke_id(gpu, device)] = (gpu.uuid, device.uuid)
    held = []
    for holding in holdings:
        name = _split(holding.device_id)[0]
        is_ours = holding.resource.startswith(VENDOR_PREFIX)
        if place := by_uuid.get(name) or (by_short_name.get(name) if is_ours else None):
            held.append(Held(holding, *place))
    return held


def outdated(held: Iterable[Held], offers: Iterable[Offer]) -> list[Held]:
    """Holdings under a name or ID that is no longer offered, so the kubelet cannot count them."""
    current = {
        (offer.resource, device.id, offer.replica_separator if device.shares else None): device
        for offer in offers
        for device in offer.devices
    }

    def is_current(holding: Holding) -> bool:
        name, separator, replica = _split(holding.device_id)
        device = current.get((holding.resource, name, separator))
        return device is not None and replica < device.capacity

    return [each for each in held if not is_current(each.holding)]


def _split(device_id: str) -> tuple[str, str | None, int]:
    parts = REPLICA.fullmatch(device_id)
    assert parts is not None
    return parts[1], parts[2], int((parts[3] or "0")[:9])
