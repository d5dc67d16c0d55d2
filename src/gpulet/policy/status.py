"""Sums up the agent's state for people and probes."""

from collections.abc import Mapping

from gpulet import __version__
from gpulet.model.hardware import Inventory
from gpulet.model.status import DriverStatus, GpuStatus, PluginState, ResourceStatus, Status

NO_HARDWARE = "this node has no NVIDIA GPU; idling"


def unhealthy_gpus(inventory: Inventory, fatal_xids: Mapping[str, int]) -> dict[str, str]:
    """Why each GPU that is out of service is so, by UUID."""
    if inventory.driver_problem:
        return {gpu.uuid: "the driver is unavailable" for gpu in inventory.gpus}
    return inventory.unreachable | {uuid: f"XID {code}" for uuid, code in fatal_xids.items()}


def driver_notice(inventory: Inventory) -> str | None:
    if not inventory.has_hardware:
        return NO_HARDWARE
    return inventory.driver_problem and f"waiting for the driver: {inventory.driver_problem}"


def build_status(
    inventory: Inventory, unhealthy: Mapping[str, str], resources: tuple[ResourceStatus, ...]
) -> Status:
    gpus = [
        GpuStatus(
            index=gpu.index,
            healthy=gpu.uuid not in unhealthy,
            reason=unhealthy.get(gpu.uuid),
            uuid=gpu.uuid,
            model=gpu.model,
            minor=gpu.minor,
            memory_bytes=gpu.memory_bytes,
            pci_address=gpu.pci_address,
            numa_node=gpu.numa_node,
            links=gpu.links,
        )
        for gpu in inventory.gpus
    ]
    gpus += [GpuStatus(index, False, reason) for index, reason in inventory.unidentified.items()]
    gpus.sort(key=lambda gpu: gpu.index)
    driver = None
    if found := inventory.driver:
        cuda = found.cuda_version and "{}.{}".format(*found.cuda_version)
        driver = DriverStatus(found.platform, found.root, found.version, cuda)
    ready, summary = _readiness(inventory, gpus, resources)
    return Status(__version__, ready, summary, driver, tuple(gpus), resources)


def _readiness(
    inventory: Inventory, gpus: list[GpuStatus], resources: tuple[ResourceStatus, ...]
) -> tuple[bool, str]:
    """A failed GPU leaves the agent ready: it must not hold up a rollout of the agent."""
    if notice := driver_notice(inventory):
        return not inventory.has_hardware, notice
    if inventory.driver is None:
        return False, "starting: looking for the driver"
    for resource in resources:
        if resource.state is not PluginState.REGISTERED:
            return False, f"{resource.name}: {resource.state}: {resource.reason}"
    return True, f"{sum(gpu.healthy for gpu in gpus)} of {len(gpus)} GPUs are healthy"
