"""Reads which GPU instances a GPU can have, and which it has."""

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml

from gpulet.hardware.mig_names import MIB, PROFILE_KINDS, instance_name
from gpulet.hardware.nvml.library import Attempt
from gpulet.model.hardware import MigInstance, MigProfile

# NVML does not take the size of these lists. No GPU has more than 8 of anything in them.
ROOM = 32


def listed(query: Callable[..., Any], parent: Any, profile_id: int, item_type: Any) -> list[Any]:
    """One of the lists that NVML keeps for each profile."""
    items, count = (item_type * ROOM)(), ctypes.c_uint(ROOM)
    query(parent, profile_id, items, ctypes.byref(count))
    return list(items[: count.value])


def read_profiles(attempt: Attempt, handle: Any, gpu_memory_bytes: int) -> tuple[MigProfile, ...]:
    profiles: dict[int, MigProfile] = {}
    for kind in PROFILE_KINDS:
        # Every driver with MIG has version 1 of this call.
        info = attempt.optional(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, kind, 1)
        if info and info.id not in profiles:
            profiles[info.id] = _profile(attempt, handle, kind, info, gpu_memory_bytes)
    return tuple(profiles.values())


def read_instances(handle: Any, profiles: tuple[MigProfile, ...]) -> tuple[MigInstance, ...]:
    query, instances = pynvml.nvmlDeviceGetGpuInstances, []
    for profile in profiles:
        for instance in listed(query, handle, profile.id, pynvml.c_nvmlGpuInstance_t):
            info = pynvml.nvmlGpuInstanceGetInfo(instance)
            instances.append(MigInstance(info.id, profile.name, info.placement.start))
    return tuple(sorted(instances, key=lambda instance: instance.start))


def _profile(
    attempt: Attempt, handle: Any, kind: int, info: Any, gpu_memory_bytes: int
) -> MigProfile:
    query = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
    place_type = pynvml.c_nvmlGpuInstancePlacement_t
    places = attempt.optional(listed, query, handle, info.id, place_type) or []
    return MigProfile(
        name=instance_name(kind, info.memorySizeMB * MIB, gpu_memory_bytes),
        id=info.id,
        starts=tuple(sorted(place.start for place in places)),
        size=max((place.size for place in places), default=0),
        count=info.instanceCount,
        memory_bytes=info.memorySizeMB * MIB,
        multiprocessors=info.multiprocessorCount,
        gpu_slices=info.sliceCount,
        engines={
            "copy": info.copyEngineCount,
            "decoder": info.decoderCount,
            "encoder": info.encoderCount,
            "jpeg": info.jpegCount,
            "ofa": info.ofaCount,
        },
    )
