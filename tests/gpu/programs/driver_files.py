"""Prints each part of NVIDIA's driver that this process can find."""

import contextlib
import ctypes
import glob
import shutil

LIBRARIES = """
    libcuda.so libcuda.so.1 libnvidia-ml.so.1 libnvidia-ptxjitcompiler.so.1 libnvidia-nvvm.so.4
    libnvidia-opencl.so.1 libEGL_nvidia.so.0 libGLX_nvidia.so.0
"""

for name in LIBRARIES.split():
    with contextlib.suppress(OSError):
        ctypes.CDLL(name)
        print(name)
for path in filter(None, [shutil.which("nvidia-smi"), *glob.glob("/dev/nvidia*")]):
    print(path)
