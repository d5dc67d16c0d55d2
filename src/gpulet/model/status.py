"""What `gpulet status` shows, as text and as JSON alike."""

import enum

from gpulet.model.base import Value
from gpulet.model.hardware import Link, Platform


class PluginState(enum.StrEnum):
    REGISTERED = "registered"
    WAITING = "waiting"
    STANDING_BY = "standing by"


class ResourceStatus(Value, frozen=True):
    name: str
    capacity: int
    healthy: int
    state: PluginState
    reason: str | None


class GpuStatus(Value, frozen=True):
    index: int
    healthy: bool
    reason: str | None
    uuid: str | None = None
    model: str | None = None
    minor: int | None = None
    memory_bytes: int | None = None
    pci_address: str | None = None
    numa_node: int | None = None
    links: dict[str, Link] = {}


class DriverStatus(Value, frozen=True):
    platform: Platform
    root: str
    version: str | None
    cuda_version: str | None


class Status(Value, frozen=True):
    version: str
    ready: bool
    summary: str
    driver: DriverStatus | None
    gpus: tuple[GpuStatus, ...]
    resources: tuple[ResourceStatus, ...]
