"""What the kubelet is offered."""

from gpulet.model.base import Value
from gpulet.model.edits import ContainerEdits, DeviceNode


class Device(Value, frozen=True):
    id: str
    healthy: bool
    numa_node: int | None
    nodes: tuple[DeviceNode, ...]


class Offer(Value, frozen=True):
    resource: str
    devices: tuple[Device, ...]
    link_scores: tuple[tuple[int, ...], ...]
    """How well each pair of devices is connected, in the order of `devices`."""
    edits: ContainerEdits
    """What a container gets whichever devices it is given."""
