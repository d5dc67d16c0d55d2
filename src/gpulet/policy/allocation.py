"""Answers the kubelet's two questions about an offer: which devices, and what they need."""

from collections.abc import Iterable, Sequence

from gpulet.model.edits import ContainerEdits
from gpulet.model.offers import Offer
from gpulet.policy.placement import Placer


class Refusal(Exception):
    """A request that cannot be granted. The pod's owner reads the message."""


class Allocator:
    """Tables built once per offer, so that a request only looks things up."""

    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self._positions = {device.id: position for position, device in enumerate(offer.devices)}
        self._placer = Placer(offer.link_scores)

    def prefer(self, available: Iterable[str], required: Sequence[str], size: int) -> list[str]:
        """Never fails: an error here would fail the pod, while a poor answer is harmless."""
        known = self._positions
        strangers = [name for name in dict.fromkeys(required) if name not in known]
        chosen = self._placer.choose(
            [known[name] for name in available if name in known],
            [known[name] for name in required if name in known],
            size - len(strangers),
        )
        return strangers + [self._offer.devices[position].id for position in chosen]

    def grant(self, device_ids: Sequence[str]) -> ContainerEdits:
        """What these devices need on top of the offer's own edits."""
        if unknown := [name for name in device_ids if name not in self._positions]:
            raise Refusal(f"{self._offer.resource} has no device {', '.join(unknown)} on this node")
        positions = sorted({self._positions[name] for name in device_ids})
        devices = self._offer.devices
        return ContainerEdits(nodes=tuple(n for at in positions for n in devices[at].nodes))
