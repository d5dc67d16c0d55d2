"""Tells from the devices that the kubelet lists whether an unknown plugin has taken a resource.

The kubelet tells a plugin nothing when another registers for its resource, or leaves again. After
the other has left, kubelets up to 1.36 list no devices, and newer ones go on listing the other's.
"""

import enum
import math
from collections.abc import Collection

# The kubelet needs a moment to take in a registration or a listing.
SETTLE_SECONDS = 0.2
REPEAT_SECONDS = 5


class Listed(enum.Enum):
    """Whose healthy devices the kubelet lists for the resource."""

    OURS = enum.auto()
    FOREIGN = enum.auto()
    NONE = enum.auto()
    NO_ANSWER = enum.auto()


class Audit:
    """What one registration knows about the unknown plugins beside it, by their sockets' names."""

    def __init__(self, strangers: Collection[str], now: float) -> None:
        self.due_at = now + SETTLE_SECONDS if strangers else math.inf
        self.is_displaced = False
        """An unknown plugin serves the resource."""
        self.is_dropped = False
        """No plugin that is still there serves it, so it has to be registered again."""
        self._bystanders = set(strangers)
        self._newcomers: set[str] = set()
        self._newcomers_seen_idle: set[str] = set()
        self._seems_dropped = False

    def sockets_changed(self, names: Collection[str], now: float) -> None:
        """`names` are those of unknown plugins' sockets that were created or deleted."""
        self._newcomers |= set(names) - self._bystanders
        self.due_at = now + SETTLE_SECONDS

    def record(self, listed: Listed, strangers: set[str], has_healthy: bool, now: float) -> None:
        """`strangers` are the unknown plugins that listen now."""
        is_foreign = listed is Listed.FOREIGN
        has_left = not self._newcomers or not self._newcomers <= strangers
        is_unserved = has_left if is_foreign else listed is Listed.NONE and has_healthy
        # Ask twice: the kubelet may only be behind, and hanging up can fail an admission.
        self.is_dropped = (is_unserved and self._seems_dropped) or (
            listed is Listed.NONE and self.is_displaced
        )
        self._seems_dropped = is_unserved
        if listed is not Listed.NO_ANSWER:
            self.is_displaced = is_foreign and not has_left
        if listed is Listed.OURS:
            self._clear_newcomers(strangers)
        is_settled = listed is not Listed.NO_ANSWER and not strangers
        pause = math.inf if is_settled else REPEAT_SECONDS
        self.due_at = now + (SETTLE_SECONDS if is_unserved else pause)

    def _clear_newcomers(self, strangers: set[str]) -> None:
        """A plugin that has twice been found not to serve the resource serves something else."""
        self._bystanders = (self._bystanders | self._newcomers_seen_idle) & strangers
        self._newcomers = strangers - self._bystanders
        self._newcomers_seen_idle = set(self._newcomers)
