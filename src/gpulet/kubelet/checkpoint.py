"""Reads the file in which the kubelet records the devices that it has handed out."""

import contextlib
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from gpulet.kubelet.api.device_plugin_pb2 import ContainerAllocateResponse
from gpulet.model.base import BAD_JSON
from gpulet.model.offers import Holding
from gpulet.policy.holdings import MigHolding, is_mig_id

CHECKPOINT = "kubelet_internal_checkpoint"


class Entry(msgspec.Struct):
    PodUID: str
    ContainerName: str
    ResourceName: str
    DeviceIDs: dict[str, list[str] | None]
    """By NUMA node."""
    AllocResp: bytes | None = None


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
        _holding(entry, device_id)
        for entry in checkpoint.Data.PodDeviceEntries or ()
        for ids in entry.DeviceIDs.values()
        for device_id in ids or ()
    ]


def _holding(entry: Entry, device_id: str) -> Holding:
    fields = (entry.ResourceName, device_id, None, None, entry.ContainerName, entry.PodUID)
    if is_mig_id(device_id):
        with contextlib.suppress(DecodeError):
            reply = ContainerAllocateResponse.FromString(entry.AllocResp or b"")
            return MigHolding(*fields, nodes=tuple(node.container_path for node in reply.devices))
    return Holding(*fields)
