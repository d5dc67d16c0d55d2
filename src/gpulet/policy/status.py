"""Sums up the agent's state for people and probes."""

from collections.abc import Mapping

from gpulet import __version__
from gpulet.model.hardware import Gpu, Inventory
from gpulet.model.offers import Offer, Plan
from gpulet.model.status import (
    ConfigStatus,
    DeviceStatus,
    DriverStatus,
    GpuStatus,
    PluginState,
    ResourceStatus,
    Status,
)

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


def device_statuses(inventory: Inventory, offers: tuple[Offer, ...]) -> tuple[DeviceStatus, ...]:
    profiles = {d.uuid: d.profile for gpu in inventory.gpus if gpu.mig for d in gpu.mig.devices}
    return tuple(
        DeviceStatus(
            resource=offer.resource,
            id=device.id,
            index=device.index,
            mig_profile=profiles.get(device.uuid),
            shares=device.shares,
            withheld=device.withheld,
        )
        for offer in offers
        for device in offer.devices
    )


def build_status(
    inventory: Inventory,
    plan: Plan,
    offers: tuple[Offer, ...],
    *,
    faults: Mapping[str, str],
    plugins: tuple[ResourceStatus, ...],
    config: ConfigStatus,
    problem: str | None,
    cluster_problem: str | None,
) -> Status:
    gpus = [_gpu_status(gpu, faults.get(gpu.uuid), plan) for gpu in inventory.gpus]
    gpus += [GpuStatus(index, False, reason) for index, reason in inventory.unidentified.items()]
    gpus.sort(key=lambda gpu: gpu.index)
    driver = None
    if found := inventory.driver:
        cuda = found.cuda_version and "{}.{}".format(*found.cuda_version)
        driver = DriverStatus(found.platform, found.root, found.version, cuda)
    # A failed GPU leaves the agent ready: it must not hold up a rollout of the agent.
    obstacle = _obstacle(inventory, plugins, config) or problem or next(iter(plan.errors), None)
    return Status(
        version=__version__,
        ready=obstacle in (None, NO_HARDWARE),
        summary=obstacle or f"{sum(gpu.healthy for gpu in gpus)} of {len(gpus)} GPUs are healthy",
        driver=driver,
        config=config,
        cluster_problem=cluster_problem,
        gpus=tuple(gpus),
        resources=plugins,
        devices=device_statuses(inventory, offers),
    )


def _gpu_status(gpu: Gpu, fault: str | None, plan: Plan) -> GpuStatus:
    return GpuStatus(
        index=gpu.index,
        healthy=fault is None,
        reason=fault,
        excluded=gpu.uuid in plan.excluded,
        invalid=plan.invalid.get(gpu.uuid),
        uuid=gpu.uuid,
        model=gpu.model,
        minor=gpu.minor,
        memory_bytes=gpu.memory_bytes,
        pci_address=gpu.pci_address,
        numa_node=gpu.numa_node,
        links=gpu.links,
    )


def _obstacle(
    inventory: Inventory, plugins: tuple[ResourceStatus, ...], config: ConfigStatus
) -> str | None:
    if not config.loaded:
        return f"waiting for a config: {config.problem or 'reading the label of this node'}"
    if notice := driver_notice(inventory):
        return notice
    if inventory.driver is None:
        return "starting: looking for the driver"
    if not inventory.gpus:
        return f"no GPU answers: {next(iter(inventory.unidentified.values()), 'none can compute')}"
    waiting = (plugin for plugin in plugins if plugin.state is not PluginState.REGISTERED)
    return next((f"{each.name}: {each.state}: {each.reason}" for each in waiting), None)
