"""Writes through a null pointer on the GPU. That ends this program's context and raises an XID."""

import os
from ctypes import c_uint64

from cuda_driver import CUDA_ERROR_ILLEGAL_ADDRESS, THREADS, Cuda

os.environ["CUDA_CACHE_DISABLE"] = "1"
cuda = Cuda()
cuda.launch(cuda.compile("store"), c_uint64(0), THREADS, times=1)
cuda.call("cuCtxSynchronize", allowed=(CUDA_ERROR_ILLEGAL_ADDRESS,))
