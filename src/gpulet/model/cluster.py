"""What the agent reads from its Node, and wants the cluster to show."""

from typing import Any

from gpulet.model.base import Value


class NodeView(Value, frozen=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class NodeState(Value, frozen=True):
    """The parts of a Node that the agent may change."""

    resource_version: str
    view: NodeView = NodeView()
    taints: tuple[dict[str, Any], ...] = ()
    """As the API server gave them, since a patch must send the whole list back."""
    allocatable: frozenset[str] = frozenset()
    """The resources of which the scheduler sees any."""


class Condition(Value, frozen=True):
    type: str
    is_true: bool
    reason: str
    message: str


class NodeWishes(Value, frozen=True):
    labels: dict[str, str] | None = None
    """Every feature label that the Node should have. `None` leaves them as they are."""
    annotations: dict[str, str] = {}
    condition: Condition | None = None
    taint_to_lift: str | None = None
    serving: frozenset[str] = frozenset()
    """The taint stays until the Node shows these, or an autoscaler would see it as useless."""


class PodName(Value, frozen=True):
    namespace: str
    name: str


class Event(Value, frozen=True):
    reason: str
    message: str
    warning: bool = True
    pod: PodName | None = None
    """What it is about, if not the Node."""
