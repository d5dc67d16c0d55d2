"""Usage: frameworks.py NAME. Computes on the GPU with a framework, and checks the result."""

import importlib
import importlib.util
import pkgutil
import sys

NOT_INSTALLED = 77
COUNT = 1024
EXPECTED = [2.0 * x + 1 for x in range(COUNT)]


def require(is_installed, what):
    if not is_installed:
        print(f"{sys.executable} has no {what}")
        sys.exit(NOT_INSTALLED)


def load(name):
    require(importlib.util.find_spec(name), name)
    return importlib.import_module(name)


def load_torch():
    torch = load("torch")
    require(torch.version.cuda, "build of torch for CUDA")
    return torch


def pytorch():
    torch = load_torch()
    values = torch.arange(COUNT, dtype=torch.float32, device="cuda")
    return (torch.eye(COUNT, device="cuda") * 2 @ values + 1).tolist()


def torch_compile():
    torch = load_torch()
    require(importlib.util.find_spec("triton"), "triton")
    values = torch.arange(COUNT, dtype=torch.float32, device="cuda")
    return torch.compile(lambda x: x * 2 + 1, fullgraph=True)(values).tolist()


def cupy():
    cupy = load("cupy")
    return (cupy.arange(COUNT, dtype=cupy.float32) * 2 + 1).tolist()


def jax():
    names = (module.name for module in pkgutil.iter_modules())
    require(any(name.startswith("jax_cuda") for name in names), "CUDA plugin for jax")
    jax = load("jax")
    values = jax.device_put(load("numpy").arange(COUNT, dtype="float32"), jax.devices("gpu")[0])
    return jax.jit(lambda x: x * 2 + 1)(values).tolist()


def numba():
    global cuda  # Numba looks for the names in a kernel among the globals.
    load("numba")
    from numba import cuda

    @cuda.jit
    def kernel(values):
        i = cuda.grid(1)
        values[i] = values[i] * 2 + 1

    values = cuda.to_device(load("numpy").arange(COUNT, dtype="float32"))
    kernel[COUNT // 256, 256](values)
    return values.copy_to_host().tolist()


assert globals()[sys.argv[1]]() == EXPECTED
