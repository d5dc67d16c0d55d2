"""A GPU as the PCI bus shows it, which is all that is left once NVML cannot see it."""

from gpulet.model.base import Value
from gpulet.model.edits import DeviceNode


def is_vfio(driver: str | None) -> bool:
    """vfio-pci, or a variant such as Grace's nvgrace_gpu_vfio_pci."""
    return (driver or "").replace("-", "_").endswith("vfio_pci")


class Card(Value, frozen=True):
    address: str
    device_id: int
    name: str | None
    """In the PCI ID database."""
    drivers: dict[str, str | None]
    """Of the GPU and the card's other functions, by address."""
    numa_node: int | None = None
    iommu_group: str | None = None
    strangers: tuple[str, ...] = ()
    """What else is in that group and keeps it from being given away."""
    nodes: tuple[DeviceNode, ...] = ()
    """All that a virtual machine needs, or none if one is missing."""

    @property
    def is_bound(self) -> bool:
        return all(map(is_vfio, self.drivers.values()))
