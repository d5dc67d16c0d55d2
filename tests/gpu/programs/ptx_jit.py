"""Has the driver compile a kernel from PTX, runs it, and checks each value."""

import os
from ctypes import c_float, c_size_t, sizeof

from cuda_driver import Cuda

COUNT = 1024

os.environ["CUDA_CACHE_DISABLE"] = "1"  # A cached kernel would not need the compiler.
cuda = Cuda()
floats = (c_float * COUNT)(*range(COUNT))
address = cuda.allocate(sizeof(floats))
cuda.call("cuMemcpyHtoD_v2", address, floats, c_size_t(sizeof(floats)))
cuda.launch(cuda.compile("repeat"), address, COUNT, times=3)
cuda.call("cuCtxSynchronize")
cuda.call("cuMemcpyDtoH_v2", floats, address, c_size_t(sizeof(floats)))
assert list(floats) == [8 * x + 7 for x in range(COUNT)]
