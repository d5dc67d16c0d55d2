"""The questions that the worker asks NVML."""

import collections
import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml

from gpulet.hardware.nvml import library
from gpulet.hardware.nvml.library import error_text, optional
from gpulet.hardware.nvml.messages import (
    NO_INSTANCE,
    Describe,
    Described,
    Failed,
    Open,
    Opened,
    Reply,
    Request,
    Return,
    Wiring,
)
from gpulet.hardware.nvml.mig import MigReader
from gpulet.model.hardware import Gpu, PcieLevel, XidEvent

EVENT_WAIT_MILLISECONDS = 5000
PCIE_LEVELS = {level.nvml_level: level for level in PcieLevel}


class Session:
    def __init__(self, on_xid: Callable[[XidEvent], None]) -> None:
        self._on_xid = on_xid
        self._event_set: Any = None
        self._handles: dict[str, Any] = {}
        self._wiring: dict[str, Wiring] = {}
        self._mig: dict[str, MigReader] = {}

    def answer(self, request: Request) -> Reply:
        try:
            match request:
                case Open():
                    return self._open(request)
                case Describe():
                    return self._describe(request.index)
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

    def _describe(self, index: int) -> Described:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        memory_bytes = (memory.total or None) if memory else None
        pci = optional(pynvml.nvmlDeviceGetPciInfo, handle)
        if uuid not in self._wiring:
            self._wiring[uuid] = self._read_wiring(handle)
            self._handles[uuid] = handle
            self._mig[uuid] = MigReader(handle)
            if self._event_set is not None:
                xids = pynvml.nvmlEventTypeXidCriticalError
                optional(pynvml.nvmlDeviceRegisterEvents, handle, xids, self._event_set)
        gpu = Gpu(
            index=index,
            uuid=uuid,
            model=optional(pynvml.nvmlDeviceGetName, handle),
            minor=optional(pynvml.nvmlDeviceGetMinorNumber, handle),
            memory_bytes=memory_bytes,
            compute_capability=optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
            pci_address=_pci_address(pci) if pci else None,
            nvswitch_links=self._wiring[uuid].nvswitch_links,
            clique=_clique(handle),
            mig=self._mig[uuid].read(memory_bytes),
        )
        return Described(gpu, self._wiring[uuid])

    def _read_wiring(self, handle: Any) -> Wiring:
        pcie = {}
        for uuid, peer in self._handles.items():
            try:
                level = pynvml.nvmlDeviceGetTopologyCommonAncestor(handle, peer)
            except pynvml.NVMLError:
                continue  # It may be the peer that is lost.
            if level in PCIE_LEVELS:
                pcie[uuid] = PCIE_LEVELS[level]
        nvlinks: collections.Counter[str] = collections.Counter()
        nvswitch_links = 0
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
            if not optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
                continue
            remote_type = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            if remote_type == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                nvswitch_links += 1
            elif remote := optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
                nvlinks[_pci_address(remote)] += 1
        return Wiring(pcie, dict(nvlinks), nvswitch_links)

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
            instances = [
                id_ if tells_instances and id_ != NO_INSTANCE else None
                for id_ in (event.gpuInstanceId, event.computeInstanceId)
            ]
            # Asking NVML whose event it is could fail on the very GPU that raised it.
            for uuid, handle in list(self._handles.items()):
                is_xid = event.eventType == pynvml.nvmlEventTypeXidCriticalError
                if is_xid and _address(handle) == _address(event.device):
                    self._on_xid(XidEvent(uuid, event.eventData, *instances))


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _pci_address(pci: Any) -> str:
    """As sysfs spells it. The numbers are in every version of the structure; the text moved."""
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _clique(handle: Any) -> str | None:
    if library.has_symbol("nvmlDeviceGetGpuFabricInfoV"):
        query, fabric = pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v2_t()
    else:
        query, fabric = pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()
    optional(query, handle, ctypes.byref(fabric))
    has_joined = fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED
    if not has_joined or fabric.status != Return.SUCCESS or not any(fabric.clusterUuid):
        return None
    digits = bytes(fabric.clusterUuid).hex()
    cluster = "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))
    return f"{cluster}.{fabric.cliqueId}"
