"""Reads the file in which the kubelet records the devices that it has handed out."""

from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from gpulet.kubelet.api.device_plugin_pb2 import ContainerAllocateResponse
from gpulet.model.base import BAD_JSON
from gpulet.model.offers import Holding
from gpulet.policy.holdings import Grant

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


def read_checkpoint(plugin_dir: Path) -> list[Grant]:
    """It knows pods only by their UID, and may still list some that are gone."""
    try:
        checkpoint = msgspec.json.decode((plugin_dir / CHECKPOINT).read_bytes(), type=Checkpoint)
    except (OSError, *BAD_JSON):
        return []
    grants = (Grant(_holdings(e), _nodes(e)) for e in checkpoint.Data.PodDeviceEntries or ())
    return [grant for grant in grants if grant.holdings]


def _holdings(entry: Entry) -> tuple[Holding, ...]:
    return tuple(
        Holding(entry.ResourceName, device_id, container=entry.ContainerName, pod_uid=entry.PodUID)
        for ids in entry.DeviceIDs.values()
        for device_id in ids or ()
    )


def _nodes(entry: Entry) -> frozenset[str]:
    try:
        reply = ContainerAllocateResponse.FromString(entry.AllocResp or b"")
    except DecodeError:
        return frozenset()
    return frozenset(node.container_path for node in reply.devices)
