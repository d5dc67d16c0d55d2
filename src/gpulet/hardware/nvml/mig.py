"""Reads a GPU's MIG mode and devices."""

from typing import Any

import pynvml

from gpulet.hardware.mig_names import MIB, PROFILE_KINDS, device_name, instance_name
from gpulet.hardware.nvml.library import OUT_OF_REACH, error_text, optional
from gpulet.hardware.nvml.messages import Return
from gpulet.model.hardware import Mig, MigDevice

ATTEMPTS = 3
# The driver derives a UUID from a device's place, so one that was replaced between two polls
# may go by its forerunner's.
POLLS_BETWEEN_FULL_READS = 15
NO_MIG = (Return.NOT_SUPPORTED, Return.FUNCTION_NOT_FOUND)


class Unreadable(Exception):
    pass


class MigReader:
    """One GPU's. Most polls only list the UUIDs, since a full read takes milliseconds."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._kinds: dict[int, int] = {}
        self._enabled = False
        self._devices: tuple[MigDevice, ...] = ()
        self._polls = 0
        self.instance_handles: dict[int, Any] = {}
        """That of one device in each GPU instance, by the instance's ID."""

    def read(self, gpu_memory_bytes: int | None) -> Mig | None:
        """Raises only if the GPU is out of reach."""
        self._polls += 1
        if self._polls % POLLS_BETWEEN_FULL_READS == 0:
            self._devices = ()
        for _ in range(ATTEMPTS):
            try:
                return self._read_once(gpu_memory_bytes)
            except pynvml.NVMLError as error:
                if error.value in OUT_OF_REACH:
                    raise
                cause = error_text(error)
            except (Unreadable, UnicodeDecodeError) as error:
                cause = str(error)
            self._devices = ()
        self.instance_handles = {}
        problem = f"cannot read its MIG layout: {cause}; check `nvidia-smi -L` on the host"
        return Mig(self._enabled, problem=problem)

    def _read_once(self, gpu_memory_bytes: int | None) -> Mig | None:
        try:
            current, _pending = pynvml.nvmlDeviceGetMigMode(self._handle)
        except pynvml.NVMLError as error:
            if error.value in NO_MIG:
                return None
            raise
        self._enabled = current == pynvml.NVML_DEVICE_MIG_ENABLE
        handles = self._list() if self._enabled else {}
        if list(handles) != [(device.index, device.uuid) for device in self._devices]:
            self._devices = tuple(
                self._describe(index, uuid, handle, gpu_memory_bytes)
                for (index, uuid), handle in handles.items()
            )
            if handles and self._list().keys() != handles.keys():
                raise Unreadable("it keeps changing")
        self.instance_handles = {d.gpu_instance_id: handles[d.index, d.uuid] for d in self._devices}
        return Mig(self._enabled, self._devices)

    def _list(self) -> dict[tuple[int, str], Any]:
        """Handles by index and UUID. The indexes may have gaps."""
        handles = {}
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(self._handle)):
            try:
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self._handle, index)
            except pynvml.NVMLError as error:
                if error.value not in (Return.NOT_FOUND, Return.INVALID_ARGUMENT):
                    raise
            else:
                handles[index, pynvml.nvmlDeviceGetUUID(handle)] = handle
        return handles

    def _describe(
        self, index: int, uuid: str, handle: Any, gpu_memory_bytes: int | None
    ) -> MigDevice:
        if not gpu_memory_bytes:
            raise Unreadable("the driver does not tell the GPU's memory, which names its profiles")
        facts = pynvml.nvmlDeviceGetAttributes(handle)
        instance_id = pynvml.nvmlDeviceGetGpuInstanceId(handle)
        memory_bytes = facts.memorySizeMB * MIB
        name = instance_name(self._kind_of(instance_id), memory_bytes, gpu_memory_bytes)
        return MigDevice(
            index=index,
            uuid=uuid,
            profile=device_name(name, facts.gpuInstanceSliceCount, facts.computeInstanceSliceCount),
            gpu_instance_id=instance_id,
            compute_instance_id=pynvml.nvmlDeviceGetComputeInstanceId(handle),
            memory_bytes=memory_bytes,
            multiprocessors=facts.multiprocessorCount,
            gpu_slices=facts.gpuInstanceSliceCount,
            compute_slices=facts.computeInstanceSliceCount,
            engines={
                "copy": facts.sharedCopyEngineCount,
                "decoder": facts.sharedDecoderCount,
                "encoder": facts.sharedEncoderCount,
                "jpeg": facts.sharedJpegCount,
                "ofa": facts.sharedOfaCount,
            },
        )

    def _kind_of(self, instance_id: int) -> int:
        instance = pynvml.nvmlDeviceGetGpuInstanceById(self._handle, instance_id)
        profile_id = pynvml.nvmlGpuInstanceGetInfo(instance).profileId
        if profile_id not in self._kinds:
            for kind in PROFILE_KINDS:
                # Every driver with MIG has version 1 of this call.
                if info := optional(
                    pynvml.nvmlDeviceGetGpuInstanceProfileInfo, self._handle, kind, 1
                ):
                    self._kinds.setdefault(info.id, kind)
        if profile_id not in self._kinds:
            raise Unreadable(f"GPU instance {instance_id} has the unknown profile ID {profile_id}")
        return self._kinds[profile_id]
