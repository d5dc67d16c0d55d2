"""What the agent reads from its Node, and wants the cluster to show."""

from gpulet.model.base import Value


class NodeView(Value, frozen=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class NodeWishes(Value, frozen=True):
    labels: dict[str, str] | None = None
    """Every feature label that the Node should have. `None` leaves them as they are."""
    annotations: dict[str, str] = {}
    taint_to_lift: str | None = None


class PodName(Value, frozen=True):
    namespace: str
    name: str


class Event(Value, frozen=True):
    reason: str
    message: str
    warning: bool = True
    pod: PodName | None = None
    """What it is about, if not the Node."""
