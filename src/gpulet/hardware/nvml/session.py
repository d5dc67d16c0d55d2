"""The questions that the worker asks NVML."""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml
from msgspec.structs import replace

from gpulet.hardware.nvml import library
from gpulet.hardware.nvml.device import Device
from gpulet.hardware.nvml.library import error_text, optional
from gpulet.hardware.nvml.messages import (
    NO_INSTANCE,
    CreateMig,
    Describe,
    Described,
    DestroyMig,
    Failed,
    Measure,
    Measured,
    News,
    Open,
    Opened,
    Ping,
    RecoveryActionChanged,
    Reply,
    Request,
    Return,
    SetMigMode,
)
from gpulet.hardware.nvml.mig_changes import carry_out
from gpulet.hardware.nvml.pcie import PcieLevels
from gpulet.hardware.nvml.usage import UsageReader
from gpulet.model.hardware import XidEvent

EVENT_WAIT_MILLISECONDS = 5000
XID = pynvml.nvmlEventTypeXidCriticalError
RECOVERY_ACTION = pynvml.nvmlEventTypeGpuRecoveryAction


class Session:
    def __init__(self, on_news: Callable[[News], None]) -> None:
        self._on_news = on_news
        self._event_set: Any = None
        self._devices: dict[str, Device] = {}
        self._turns: dict[int, threading.Lock] = {}
        self._pcie = PcieLevels()
        self._usage = UsageReader()

    def answer(self, request: Request) -> Reply:
        try:
            match request:
                case Open():
                    return self._open(request)
                case Describe(index):
                    with self._turns.setdefault(index, threading.Lock()):
                        return self._describe(request)
                case Measure(uuids, fields, seconds):
                    devices = [self._devices[uuid] for uuid in uuids]
                    return Measured(self._usage.read(devices, fields, seconds))
                case CreateMig(uuid) | DestroyMig(uuid) | SetMigMode(uuid):
                    self._devices[uuid].mig.forget()
                    return carry_out(self._devices[uuid].handle, request)
                case Ping():
                    return request
        except pynvml.NVMLError as error:
            return Failed(error.value, error_text(error))

    def _open(self, request: Open) -> Opened | Failed:
        try:
            library.load(request.loader, request.libraries)
        except OSError as error:
            return Failed(Return.LIBRARY_NOT_FOUND, str(error))
        pynvml.nvmlInit()
        cuda = optional(pynvml.nvmlSystemGetCudaDriverVersion)
        opened = Opened(
            driver_version=optional(pynvml.nvmlSystemGetDriverVersion),
            cuda_version=(cuda // 1000, cuda % 1000 // 10) if cuda else None,
            gpu_count=pynvml.nvmlDeviceGetCount(),
        )
        if opened.gpu_count == 0:
            optional(pynvml.nvmlShutdown)  # NVML only counts afresh when it is initialised afresh.
        elif self._event_set is None:
            self._event_set = optional(pynvml.nvmlEventSetCreate)
            if self._event_set is not None:
                threading.Thread(target=self._forward_events, daemon=True).start()
        return opened

    def _describe(self, request: Describe) -> Described:
        handle = pynvml.nvmlDeviceGetHandleByIndex(request.index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        if uuid not in self._devices:
            self._devices[uuid] = Device(uuid, handle)
            if self._event_set is not None:
                # One type that the GPU lacks would fail the whole registration.
                supported = optional(pynvml.nvmlDeviceGetSupportedEventTypes, handle) or 0
                types = XID | (supported & RECOVERY_ACTION)
                optional(pynvml.nvmlDeviceRegisterEvents, handle, types, self._event_set)
        described = self._devices[uuid].describe(request.index, request.thorough)
        pcie = self._pcie.read(request.index, self._devices[uuid], request.shunned)
        return replace(described, wiring=replace(described.wiring, pcie=pcie))

    def _forward_events(self) -> None:
        # The older call leaves the instance IDs at 0, which is a real instance.
        tells_instances = library.has_symbol("nvmlEventSetWait_v2")
        while True:
            try:
                event = pynvml.nvmlEventSetWait(self._event_set, EVENT_WAIT_MILLISECONDS)
            except pynvml.NVMLError as error:
                # A lost GPU makes every wait fail at once. Polling finds out which it is.
                time.sleep(0.001 if error.value == Return.TIMEOUT else 0.05)
                continue
            if event.eventType == RECOVERY_ACTION:
                self._on_news(RecoveryActionChanged())
            instances = [
                id_ if tells_instances and id_ != NO_INSTANCE else None
                for id_ in (event.gpuInstanceId, event.computeInstanceId)
            ]
            # Asking NVML whose event it is could fail on the very GPU that raised it.
            for device in list(self._devices.values()):
                if event.eventType == XID and _address(device.handle) == _address(event.device):
                    self._on_news(XidEvent(device.uuid, event.eventData, *instances))


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
