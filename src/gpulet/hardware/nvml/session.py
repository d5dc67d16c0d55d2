"""The questions that the worker asks NVML."""

import threading
from collections.abc import Callable

import pynvml
from msgspec.structs import replace

from gpulet.hardware.nvml import library
from gpulet.hardware.nvml.device import Device
from gpulet.hardware.nvml.events import EventListener
from gpulet.hardware.nvml.library import error_text, optional
from gpulet.hardware.nvml.messages import (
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
    Reply,
    Request,
    Return,
    SetMigMode,
)
from gpulet.hardware.nvml.mig_changes import carry_out
from gpulet.hardware.nvml.pcie import PcieLevels
from gpulet.hardware.nvml.usage import UsageReader


class Session:
    def __init__(self, on_news: Callable[[News], None]) -> None:
        self._events = EventListener(on_news)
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
        return opened

    def _describe(self, request: Describe) -> Described:
        handle = pynvml.nvmlDeviceGetHandleByIndex(request.index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        if uuid not in self._devices:
            self._devices[uuid] = Device(uuid, handle)
        device = self._devices[uuid]
        self._events.watch(device)
        described = device.describe(request.index, request.thorough)
        pcie = self._pcie.read(request, device)
        return replace(described, wiring=replace(described.wiring, pcie=pcie))
