"""Usage: load.py MIB. Keeps the GPU's cores, memory and PCIe link steadily busy."""

import os
import sys
import time
from ctypes import byref, c_size_t, c_void_p

from cuda_driver import Cuda

# It ends by itself in case the test that should stop it was killed.
SECONDS = 90
# Unequal, so that the two directions cannot be mistaken for each other.
BYTES_TO_GPU, BYTES_FROM_GPU = c_size_t(4 << 20), c_size_t(1 << 20)

os.environ["CUDA_CACHE_DISABLE"] = "1"
size = int(sys.argv[1]) << 20
cuda = Cuda()
function, address, on_host = cuda.compile("repeat"), cuda.allocate(size), c_void_p()
cuda.call("cuMemAllocHost_v2", byref(on_host), BYTES_TO_GPU)
print("at work", flush=True)
end = time.monotonic() + SECONDS
while time.monotonic() < end:
    cuda.call("cuMemcpyHtoD_v2", address, on_host, BYTES_TO_GPU)
    for _ in range(4):
        cuda.launch(function, address, size // 4, times=64)
    cuda.call("cuMemcpyDtoH_v2", on_host, address, BYTES_FROM_GPU)
