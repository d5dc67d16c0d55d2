"""What `gpulet status` shows, as text and as JSON alike."""

import enum

from gpulet.model.base import Value
from gpulet.model.hardware import Link, Platform
from gpulet.model.offers import Shares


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
    excluded: bool = False
    invalid: str | None = None
    """Why its MIG layout cannot be offered."""
    uuid: str | None = None
    model: str | None = None
    minor: int | None = None
    memory_bytes: int | None = None
    pci_address: str | None = None
    numa_node: int | None = None
    links: dict[str, Link] = {}


class DeviceStatus(Value, frozen=True):
    resource: str
    id: str
    index: str
    mig_profile: str | None
    shares: Shares | None
    withheld: str | None


class ConfigStatus(Value, frozen=True):
    loaded: bool
    file: str | None = None
    problem: str | None = None
    """Why the latest config was refused."""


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
    config: ConfigStatus
    cluster_problem: str | None
    gpus: tuple[GpuStatus, ...]
    resources: tuple[ResourceStatus, ...]
    devices: tuple[DeviceStatus, ...]

    @property
    def is_well(self) -> bool:
        unwell = [self.config.problem, self.cluster_problem, *(d.withheld for d in self.devices)]
        unwell += [gpu.reason or gpu.invalid for gpu in self.gpus if not gpu.excluded]
        return self.ready and not any(unwell)
