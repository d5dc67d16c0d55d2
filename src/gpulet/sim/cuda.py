"""The library that validation's child loads in place of libcuda. It runs only that one kernel."""

import ctypes
import os
from pathlib import Path
from typing import Any

from gpulet.hardware.cuda import kernel
from gpulet.sim.state import STATE_FILE, Fault, read_state
from gpulet.system.files import read_if_present

SUCCESS, NO_DEVICE, JIT_COMPILER_NOT_FOUND = 0, 100, 221
ERROR_NAMES = {
    NO_DEVICE: b"CUDA_ERROR_NO_DEVICE",
    JIT_COMPILER_NOT_FOUND: b"CUDA_ERROR_JIT_COMPILER_NOT_FOUND",
}
COMPUTE_MODES = {"PROHIBITED": 2, "2": 2, "EXCLUSIVE_PROCESS": 3, "3": 3}

_loaded: list[str] = []


def _next_error(path: Path) -> int:
    """Each of the codes in the file is returned once."""
    if codes := (read_if_present(path) or "").split():
        path.write_text(" ".join(codes[1:]))
    return int(codes[0]) if codes else SUCCESS


class SimulatedCuda:
    """Output arguments arrive as `ctypes.byref` makes them."""

    def __init__(self, library_path: str) -> None:
        self._path = Path(library_path)
        _loaded.append(self._path.name)

    def cuInit(self, _: Any) -> int:
        root = next(p for p in self._path.parents if (p / STATE_FILE).exists())
        state, visible = read_state(root), os.environ["CUDA_VISIBLE_DEVICES"]
        for index, gpu in enumerate(state.profile.gpus):
            parts = [d.uuid for instance in state.instances(gpu.uuid) for d in instance.devices]
            self._fault = state.faults.get(gpu.uuid)
            names = [name for name in (gpu.uuid, *parts) if name.startswith(("GPU-", "MIG-"))]
            if visible in (str(index), *names) and self._fault is not Fault.LOST:
                mode = read_if_present((root / STATE_FILE).with_name(f"compute-mode-{gpu.uuid}"))
                self._mode = COMPUTE_MODES.get((mode or "").strip(), 0)
                return _next_error((root / STATE_FILE).with_name(f"cuda-errors-{visible}"))
        return NO_DEVICE

    def cuGetErrorName(self, code: Any, name: Any) -> int:
        name._obj.value = ERROR_NAMES.get(code.value)
        return SUCCESS

    def cuDeviceGetAttribute(self, value: Any, *_: Any) -> int:
        value._obj.value = self._mode
        return SUCCESS

    def cuModuleLoadData(self, *_: Any) -> int:
        has_compiler = any(name.startswith("libnvidia-ptxjitcompiler") for name in _loaded)
        return SUCCESS if has_compiler else JIT_COMPILER_NOT_FOUND

    def cuMemAlloc_v2(self, pointer: Any, size: Any) -> int:
        self._memory = ctypes.create_string_buffer(size.value)
        pointer._obj.value = ctypes.addressof(self._memory)
        return SUCCESS

    def cuLaunchKernel(self, *arguments: Any) -> int:
        pointer, seed = arguments[-2]
        words = kernel.expected(ctypes.c_uint.from_address(seed).value)
        if self._fault is Fault.MISCOMPUTE:
            words[-1] ^= 1
        content = words.tobytes()
        ctypes.memmove(ctypes.c_uint64.from_address(pointer).value, content, len(content))
        return SUCCESS

    def cuMemcpyDtoH_v2(self, destination: Any, source: Any, size: Any) -> int:
        ctypes.memmove(destination, source.value, size.value)
        return SUCCESS

    def _succeed(self, *_: Any) -> int:
        return SUCCESS

    cuDeviceGet = cuDevicePrimaryCtxRetain = cuCtxSetCurrent = _succeed
    cuModuleGetFunction = cuCtxSynchronize = _succeed
