"""The library that validation's child loads in place of libcuda. It interprets the kernel's PTX."""

import array
import ctypes
import os
from pathlib import Path
from typing import Any

from gpulet.hardware.cuda.constants import ComputeMode, Result
from gpulet.sim import ptx
from gpulet.sim.state import STATE_FILE, Fault, read_state
from gpulet.system.files import read_if_present

# By each spelling that `nvidia-smi --compute-mode` takes.
COMPUTE_MODES = {spelling: mode for mode in ComputeMode for spelling in (mode.name, str(mode))}
PARAMETER_TYPES = {ptx.U32: ctypes.c_uint32, ptx.U64: ctypes.c_uint64}
MEMORY_ADDRESS = 0x7F44_0000_0000
MAX_BLOCK_THREADS = 1024

_loaded: list[str] = []


def _next_error(path: Path) -> int:
    """Each of the codes in the file is returned once. A pipe in its place makes the call hang."""
    if codes := path.read_text().split() if path.exists() else []:
        path.write_text(" ".join(codes[1:]))
    return int(codes[0]) if codes else Result.SUCCESS


class SimulatedCuda:
    """Output arguments arrive as `ctypes.byref` makes them."""

    def __init__(self, library_path: str) -> None:
        self._path = Path(library_path)
        self._launch_result = Result.SUCCESS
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
                self._mode = COMPUTE_MODES.get((mode or "").strip(), ComputeMode.DEFAULT)
                return _next_error((root / STATE_FILE).with_name(f"cuda-errors-{visible}"))
        return Result.NO_DEVICE

    def cuGetErrorName(self, code: Any, name: Any) -> int:
        known = (f"CUDA_ERROR_{each.name}".encode() for each in Result if each == code.value)
        name._obj.value = next(known, None)
        return Result.SUCCESS

    def cuDeviceGetAttribute(self, value: Any, *_: Any) -> int:
        value._obj.value = self._mode
        return Result.SUCCESS

    def cuModuleLoadData(self, _: Any, text: Any) -> int:
        if not any(name.startswith("libnvidia-ptxjitcompiler") for name in _loaded):
            return Result.JIT_COMPILER_NOT_FOUND
        try:
            self._kernel = ptx.Kernel(text.value.decode())
        except ptx.InvalidPtx:
            return Result.INVALID_PTX
        return Result.SUCCESS

    def cuModuleGetFunction(self, _: Any, __: Any, name: Any) -> int:
        return Result.SUCCESS if name.value.decode() == self._kernel.name else Result.NOT_FOUND

    def cuMemAlloc_v2(self, pointer: Any, size: Any) -> int:
        self._words = array.array("I", bytes(size.value))
        pointer._obj.value = MEMORY_ADDRESS
        return Result.SUCCESS

    def cuLaunchKernel(self, _: Any, *arguments: Any) -> int:
        *shape, _shared_bytes, _stream, pointers, _extra = arguments
        blocks, grid_y, grid_z, threads, block_y, block_z = (each.value for each in shape)
        if {grid_y, grid_z, block_y, block_z} != {1}:
            return Result.NOT_SUPPORTED
        if not (blocks and 0 < threads <= MAX_BLOCK_THREADS):
            return Result.INVALID_VALUE
        values = [
            PARAMETER_TYPES[type_].from_address(pointer).value
            for type_, pointer in zip(self._kernel.parameters.values(), pointers, strict=True)
        ]
        self._launch_result = self._store(self._kernel.run(blocks, threads, values))
        if self._fault is Fault.MISCOMPUTE:
            self._words[-1] ^= 1
        return Result.SUCCESS

    def _store(self, stores: list[tuple[int, int]]) -> Result:
        words = self._words
        for address, value in stores:
            index, remainder = divmod(address - MEMORY_ADDRESS, words.itemsize)
            if remainder:
                return Result.MISALIGNED_ADDRESS
            if not 0 <= index < len(words):
                return Result.ILLEGAL_ADDRESS
            words[index] = value
        return Result.SUCCESS

    def cuCtxSynchronize(self) -> int:
        """As on a real GPU, a kernel's error shows here and not at its launch."""
        return self._launch_result

    def cuMemcpyDtoH_v2(self, destination: Any, source: Any, size: Any) -> int:
        content = self._words.tobytes()
        if source.value != MEMORY_ADDRESS or size.value > len(content):
            return Result.INVALID_VALUE
        ctypes.memmove(destination, content, size.value)
        return Result.SUCCESS

    def _succeed(self, *_: Any) -> int:
        return Result.SUCCESS

    cuDeviceGet = cuDevicePrimaryCtxRetain = cuCtxSetCurrent = _succeed
