"""Turns the inventory and its health into what the kubelet is offered."""

from collections.abc import Collection

from gpulet.model.edits import ContainerEdits
from gpulet.model.hardware import Gpu, Inventory, Link, PcieLevel, Platform
from gpulet.model.offers import Device, Offer

GPU_RESOURCE = "nvidia.com/gpu"

PCIE_SCORES = {level: 60 - level.nvml_level for level in PcieLevel}
NVLINK_SCORE = 100

# These platforms have one set of device nodes for all their GPUs, so they can only be given whole.
WHOLE_PLATFORM_IDS = {Platform.WSL2: "all", Platform.TEGRA: "tegra"}


def build_offers(
    inventory: Inventory, unhealthy: Collection[str], edits: ContainerEdits
) -> tuple[Offer, ...]:
    """`unhealthy` holds UUIDs, and `edits` give a container the driver."""
    gpus = inventory.gpus
    if inventory.driver is None or not gpus:
        return ()
    if whole_id := WHOLE_PLATFORM_IDS.get(inventory.driver.platform):
        healthy = any(gpu.uuid not in unhealthy for gpu in gpus)
        return (Offer(GPU_RESOURCE, (Device(whole_id, healthy, None, ()),), ((0,),), edits),)
    devices = tuple(
        Device(gpu.uuid, gpu.uuid not in unhealthy, gpu.numa_node, gpu.nodes) for gpu in gpus
    )
    return (Offer(GPU_RESOURCE, devices, link_scores(gpus), edits),)


def link_scores(gpus: tuple[Gpu, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(_score(gpu.links.get(peer.uuid, Link())) for peer in gpus) for gpu in gpus)


def _score(link: Link) -> int:
    pcie = PCIE_SCORES[link.pcie] if link.pcie else 0
    return pcie + NVLINK_SCORE * (link.nvlinks + link.nvswitch_links)
