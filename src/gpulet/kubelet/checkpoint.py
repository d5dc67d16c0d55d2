"""Reads the file in which the kubelet records the devices that it has handed out."""

from pathlib import Path

import msgspec

from gpulet.model.base import BAD_JSON
from gpulet.model.offers import Holding

CHECKPOINT = "kubelet_internal_checkpoint"


class Entry(msgspec.Struct):
    PodUID: str
    ContainerName: str
    ResourceName: str
    DeviceIDs: dict[str, list[str] | None]
    """By NUMA node."""


class Data(msgspec.Struct):
    PodDeviceEntries: list[Entry] | None = None


class Checkpoint(msgspec.Struct):
    Data: Data


def read_checkpoint(plugin_dir: Path) -> list[Holding]:
    """It knows pods only by their UID, and may still list some that are gone."""
    try:
        checkpoint = msgspec.json.decode((plugin_dir / CHECKPOINT).read_bytes(), type=Checkpoint)
    except (OSError, *BAD_JSON):
        return []
    return [
        Holding(entry.ResourceName, device_id, container=entry.ContainerName, pod_uid=entry.PodUID)
        for entry in checkpoint.Data.PodDeviceEntries or ()
        for ids in entry.DeviceIDs.values()
        for device_id in ids or ()
    ]
