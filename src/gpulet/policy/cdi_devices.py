"""The devices in CDI specs, under NVIDIA's names."""

from gpulet.model.edits import ContainerEdits
from gpulet.model.hardware import Inventory
from gpulet.policy.resources import WHOLE_PLATFORMS


def gpu_devices(inventory: Inventory) -> dict[str, ContainerEdits]:
    """Each GPU and MIG device by index and by UUID, so that a stored reply outlives a config."""
    devices = {}
    for gpu in inventory.gpus:
        devices[str(gpu.index)] = devices[gpu.uuid] = ContainerEdits(gpu.nodes)
        for part in gpu.mig.devices if gpu.mig else ():
            edits = ContainerEdits(gpu.nodes + part.nodes)
            devices[f"{gpu.index}:{part.index}"] = devices[part.uuid.replace("/", "_")] = edits
    if inventory.driver and inventory.driver.platform in WHOLE_PLATFORMS:
        devices |= dict.fromkeys(WHOLE_PLATFORMS[inventory.driver.platform], ContainerEdits())
    return devices
