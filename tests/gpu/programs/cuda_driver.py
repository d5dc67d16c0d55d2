"""CUDA's driver API for the programs of this folder. They need only Python's standard library."""

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

# As cuda.h has them.
CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_ILLEGAL_ADDRESS = 700
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16

THREADS = 256
# Each thread replaces its float x with 2x + 1, as many times as it is told to.
PTX = b"""
.version 4.0
.target sm_50
.address_size 64

.visible .entry repeat(.param .u64 floats, .param .u32 times)
{
    .reg .pred %again;
    .reg .u32 %block, %width, %thread, %i, %left;
    .reg .u64 %address, %offset;
    .reg .f32 %value;

    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %i, %block, %width, %thread;
    ld.param.u64 %address, [floats];
    cvta.to.global.u64 %address, %address;
    mul.wide.u32 %offset, %i, 4;
    add.u64 %address, %address, %offset;
    ld.param.u32 %left, [times];
    ld.global.f32 %value, [%address];
AGAIN:
    fma.rn.f32 %value, %value, 2.0, 1.0;
    sub.u32 %left, %left, 1;
    setp.ne.u32 %again, %left, 0;
    @%again bra AGAIN;
    st.global.f32 [%address], %value;
    ret;
}

.visible .entry store(.param .u64 floats, .param .u32 times)
{
    .reg .u64 %address;
    .reg .u32 %word;

    ld.param.u64 %address, [floats];
    ld.param.u32 %word, [times];
    st.global.u32 [%address], %word;
    ret;
}
"""


class Cuda:
    """A context on the first visible device."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.device, context = c_int(), c_void_p()
        self.call("cuInit", c_uint(0))
        self.call("cuDeviceGet", byref(self.device), c_int(0))
        self.call("cuDevicePrimaryCtxRetain", byref(context), self.device)
        self.call("cuCtxSetCurrent", context)

    def call(self, name, *arguments, allowed=(0,)):
        code = getattr(self.library, name)(*arguments)
        if code not in allowed:
            sys.exit(f"{name} returned {code}")
        return code

    def allocate(self, size):
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return address

    def compile(self, name):
        module, function = c_void_p(), c_void_p()
        self.call("cuModuleLoadData", byref(module), PTX)
        self.call("cuModuleGetFunction", byref(function), module, name.encode())
        return function

    def launch(self, function, address, count, times):
        """With a thread for each of `count` floats."""
        number = c_uint(times)
        parameters = (c_void_p * 2)(ctypes.addressof(address), ctypes.addressof(number))
        shape = map(c_uint, (count // THREADS, 1, 1, THREADS, 1, 1))
        self.call("cuLaunchKernel", function, *shape, c_uint(0), None, parameters, None)
