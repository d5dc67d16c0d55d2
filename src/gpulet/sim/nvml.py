"""Stands in for libnvidia-ml.so: the same symbols, C arguments and return codes.

Each function takes what pynvml passes to the real one. Output arguments arrive as `byref`
objects, whose `_obj` is the value to fill.
"""

import ctypes
import functools
import os
import select
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from gpulet.hardware.nvml.messages import Return
from gpulet.sim.profile import DriverProfile, GpuProfile
from gpulet.sim.state import EVENTS_FILE, STATE_FILE, Fault, NodeState, SimulatedEvent, read_state
from gpulet.system import inotify

XID_EVENT = 8
NO_INSTANCE = 0xFFFFFFFF
REMOTE_GPU, REMOTE_SWITCH = 0, 2
ERROR_TEXT = b"Unknown Error"


class Refusal(Exception):
    def __init__(self, code: Return) -> None:
        self.code = code


class SimulatedNvml:
    """Looks symbols up as `ctypes.CDLL` does."""

    def __init__(self, library_path: str) -> None:
        root = next(p for p in Path(library_path).parents if (p / STATE_FILE).exists())
        self._calls = Calls(root)

    def __getattr__(self, symbol: str) -> Callable[..., object]:
        if symbol == "nvmlErrorString":
            return lambda _: ERROR_TEXT
        function = getattr(self._calls, OLDER_NAMES.get(symbol, symbol))
        if symbol in self._calls.driver.missing_symbols:
            raise AttributeError(symbol)
        return functools.partial(_return_code, function)


def _return_code(function: Callable[..., None], *arguments: Any) -> int:
    try:
        function(*(getattr(argument, "_obj", argument) for argument in arguments))
    except Refusal as refusal:
        return refusal.code.value
    return Return.SUCCESS.value


def _supported(value: Any) -> Any:
    if value is None:
        raise Refusal(Return.NOT_SUPPORTED)
    return value


def _number(argument: Any) -> int:
    return int(getattr(argument, "value", argument))


def _point(handle: Any, address: int) -> None:
    ctypes.c_void_p.from_buffer(handle).value = address


def _fill_pci(pci: Any, address: str | None) -> None:
    pci.domain, pci.bus, pci.device = (int(n, 16) for n in _supported(address)[:-2].split(":"))


OLDER_NAMES = {
    "nvmlInit_v2": "nvmlInitWithFlags",
    "nvmlDeviceGetPciInfo_v2": "nvmlDeviceGetPciInfo_v3",
    "nvmlDeviceGetNvLinkRemotePciInfo": "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlEventSetWait": "nvmlEventSetWait_v2",
}


class Calls:
    """A GPU's handle is its index plus one, since a null pointer is no handle."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._state_path = str(root / STATE_FILE)
        self._revision: object = None
        self._registered: set[str] = set()
        self._events: BinaryIO
        state = self._current()
        if state.driver is None:
            raise OSError("the simulated driver has been removed")
        self.driver: DriverProfile = state.driver

    def _current(self) -> NodeState:
        status = os.stat(self._state_path)
        if (revision := (status.st_ino, status.st_mtime_ns)) != self._revision:
            self._state, self._revision = read_state(self._root), revision
        return self._state

    def _check_module(self) -> NodeState:
        state = self._current()
        if state.module_version is None:
            raise Refusal(Return.DRIVER_NOT_LOADED)
        if state.module_version != self.driver.version:
            raise Refusal(Return.VERSION_MISMATCH)
        return state

    def _gpu_at(self, index: int) -> GpuProfile:
        gpus = self._check_module().profile.gpus
        if not 0 <= index < len(gpus):
            raise Refusal(Return.INVALID_ARGUMENT)
        while (fault := self._current().faults.get(gpus[index].uuid)) is Fault.HANG:
            time.sleep(0.1)
        if fault is Fault.CRASH:
            os.kill(os.getpid(), signal.SIGKILL)
        if fault is Fault.LOST:
            raise Refusal(Return.GPU_IS_LOST)
        return gpus[index]

    def _gpu(self, handle: Any) -> GpuProfile:
        return self._gpu_at((ctypes.c_void_p.from_buffer(handle).value or 0) - 1)

    def _nvlink_peer(self, handle: Any, link: Any) -> GpuProfile | None:
        """The GPU at the other end, or `None` for a switch."""
        gpu = self._gpu(handle)
        counts = zip(self._state.profile.gpus, gpu.nvlinks, strict=False)
        peers = [None] * gpu.nvswitch_links + [peer for peer, n in counts for _ in range(n)]
        if _number(link) >= len(peers):
            raise Refusal(Return.NOT_SUPPORTED)
        return peers[_number(link)]

    def nvmlInitWithFlags(self, *_: Any) -> None:
        self._check_module()

    def nvmlShutdown(self) -> None:
        self._registered.clear()

    def nvmlSystemGetDriverVersion(self, text: Any, _: Any) -> None:
        text.value = self.driver.version.encode()

    def nvmlSystemGetCudaDriverVersion(self, version: Any) -> None:
        version.value = _supported(self.driver.cuda_number or None)

    def nvmlDeviceGetCount_v2(self, count: Any) -> None:
        count.value = len(self._check_module().profile.gpus)

    def nvmlDeviceGetHandleByIndex_v2(self, index: Any, handle: Any) -> None:
        self._gpu_at(_number(index))
        _point(handle, _number(index) + 1)

    def nvmlDeviceGetUUID(self, handle: Any, text: Any, _: Any) -> None:
        text.value = self._gpu(handle).uuid.encode()

    def nvmlDeviceGetName(self, handle: Any, text: Any, _: Any) -> None:
        text.value = _supported(self._gpu(handle).model).encode()

    def nvmlDeviceGetMinorNumber(self, handle: Any, minor: Any) -> None:
        minor.value = _supported(self._gpu(handle).minor)

    def nvmlDeviceGetMemoryInfo(self, handle: Any, memory: Any) -> None:
        memory.total = memory.free = _supported(self._gpu(handle).memory_bytes)

    def nvmlDeviceGetCudaComputeCapability(self, handle: Any, major: Any, minor: Any) -> None:
        major.value, minor.value = _supported(self._gpu(handle).compute_capability)

    def nvmlDeviceGetPciInfo_v3(self, handle: Any, pci: Any) -> None:
        _fill_pci(pci, self._gpu(handle).pci_address)

    def nvmlDeviceGetTopologyCommonAncestor(self, handle: Any, other: Any, level: Any) -> None:
        gpu, peer = self._gpu(handle), self._gpu(other)
        levels = dict(zip((each.uuid for each in self._state.profile.gpus), gpu.pcie, strict=False))
        level.value = _supported(levels.get(peer.uuid)).nvml_level

    def nvmlDeviceGetNvLinkState(self, handle: Any, link: Any, active: Any) -> None:
        self._nvlink_peer(handle, link)
        active.value = 1

    def nvmlDeviceGetNvLinkRemoteDeviceType(self, handle: Any, link: Any, kind: Any) -> None:
        kind.value = REMOTE_GPU if self._nvlink_peer(handle, link) else REMOTE_SWITCH

    def nvmlDeviceGetNvLinkRemotePciInfo_v2(self, handle: Any, link: Any, pci: Any) -> None:
        peer = self._nvlink_peer(handle, link)
        _fill_pci(pci, peer.pci_address if peer else "ffffffff:ff:ff.0")

    def nvmlEventSetCreate(self, event_set: Any) -> None:
        self._watch = inotify.FolderWatch()
        self._watch.add((self._root / EVENTS_FILE).parent, inotify.CONTENTS)
        self._events = (self._root / EVENTS_FILE).open("rb")
        self._events.seek(0, os.SEEK_END)  # As with the real one, earlier events are gone.
        _point(event_set, 1)

    def nvmlDeviceRegisterEvents(self, handle: Any, *_: Any) -> None:
        self._registered.add(self._gpu(handle).uuid)

    def nvmlEventSetWait_v2(self, _: Any, data: Any, milliseconds: Any) -> None:
        while True:
            self._watch.drain()
            for line in self._events:
                event = msgspec.json.decode(line, type=SimulatedEvent)
                if event.uuid in self._registered:
                    uuids = [gpu.uuid for gpu in self._state.profile.gpus]
                    _point(data.device, uuids.index(event.uuid) + 1)
                    data.eventType, data.eventData = XID_EVENT, event.code
                    data.gpuInstanceId = data.computeInstanceId = NO_INSTANCE
                    return
            if not select.select([self._watch], [], [], _number(milliseconds) / 1000)[0]:
                raise Refusal(Return.TIMEOUT)
