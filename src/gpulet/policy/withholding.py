"""Decides which devices the kubelet is told are unhealthy, and why."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpulet.config.sections import VENDOR_PREFIX
from gpulet.model.offers import Device, Offer
from gpulet.policy.holdings import Held

CHANGING = "its config is changing"
MPS_UNCHECKED = "the MPS daemon has not been checked yet"


@dataclass(frozen=True)
class Obstacles:
    node: str | None
    """A problem that keeps every GPU from being used."""
    faults: Mapping[str, str]
    """By the UUID of a GPU or a MIG device."""
    outdated: Sequence[Held]
    changing: Collection[str]
    """GPUs that were just withdrawn under another name, whose holders are not known yet."""
    mps: Mapping[str, str | None]
    """By the UUID of a device."""


def withhold(offers: tuple[Offer, ...], obstacles: Obstacles) -> tuple[Offer, ...]:
    offered = tuple(
        replace(
            offer,
            devices=tuple(replace(d, withheld=_reason(d, obstacles)) for d in offer.devices),
        )
        for offer in offers
    )
    # The kubelet cannot restart a container whose resource has had no plugin for five minutes.
    retired = {held.holding.resource for held in obstacles.outdated} - {o.resource for o in offers}
    return offered + tuple(
        Offer(name, ()) for name in sorted(retired) if name.startswith(VENDOR_PREFIX)
    )


def _reason(device: Device, obstacles: Obstacles) -> str | None:
    faults = obstacles.faults
    if reason := obstacles.node or faults.get(device.gpu_uuid) or faults.get(device.uuid):
        return reason
    for held in obstacles.outdated:
        if held.overlaps(device.gpu_uuid, device.uuid):
            holding = held.holding
            return f"{held.holder} still holds it as {holding.resource} ({holding.device_id})"
    if device.gpu_uuid in obstacles.changing:
        return CHANGING
    return obstacles.mps.get(device.uuid, MPS_UNCHECKED) if device.is_mps else None
