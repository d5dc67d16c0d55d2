"""Usage: limits.py MIB_OF_A_SHARE. Prints how much of the GPU this process can have, as JSON."""

import json
import sys
from ctypes import byref, c_int, c_size_t, c_uint64

from cuda_driver import CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, CUDA_ERROR_OUT_OF_MEMORY, Cuda


def gets(size):
    address, allowed = c_uint64(), (0, CUDA_ERROR_OUT_OF_MEMORY)
    if cuda.call("cuMemAlloc_v2", byref(address), c_size_t(size), allowed=allowed):
        return False
    cuda.call("cuMemFree_v2", address)
    return True


share = int(sys.argv[1]) << 20
cuda = Cuda()
count, attribute = c_int(), c_int(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
free, total = c_size_t(), c_size_t()
cuda.call("cuDeviceGetAttribute", byref(count), attribute, cuda.device)
cuda.call("cuMemGetInfo_v2", byref(free), byref(total))
found = {
    "multiprocessors": count.value,
    "freeMib": free.value >> 20,
    "getsHalfAShare": gets(share // 2),
    "getsMoreThanAShare": gets(share * 9 // 8),
}
print(json.dumps(found))
