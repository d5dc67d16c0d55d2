"""Programs in runc, on an image with no driver, with only what the Allocate response names."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gpu.harness.host import output_of
from tests.gpu.harness.outcomes import not_applicable, not_checked, seconds_left
from tests.gpu.harness.target import PROGRAMS, cuda_output, skip_on_stub

# The exit status with which a program says that the machine does not have it.
NOT_INSTALLED = 77
PROGRAM_SECONDS = 120
# The slowest come first.
FRAMEWORKS = {
    "torch.compile": ("frameworks.py", "torch_compile"),
    "PyTorch": ("frameworks.py", "pytorch"),
    "JAX": ("frameworks.py", "jax"),
    "CuPy": ("frameworks.py", "cupy"),
    "Numba": ("frameworks.py", "numba"),
    "OpenCL": ("loaders.py", "opencl"),
    "EGL": ("loaders.py", "egl"),
    "Vulkan": ("loaders.py", "vulkan"),
}
ENVIRONMENT = {
    # JAX would take most of the GPU's memory from the programs beside it.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "CUDA_CACHE_DISABLE": "1",
}
# Each run gets empty ones: a kernel that the machine compiled earlier would need no compiler.
CACHES = ("CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")
LINKED_WITH_CUDA = r"""
#include <stdio.h>
int cuInit(unsigned flags);
int main(void) {
    int code = cuInit(0);
    if (code) fprintf(stderr, "cuInit returned %d\n", code);
    return code != 0;
}
"""
FIND_CUDA = "import ctypes.util; print(ctypes.util.find_library('cuda'))"


def test_the_image_has_no_driver_of_its_own(host, runc):
    """Otherwise a program could pass on files that the response does not name."""
    result = runc.run(None, host.python, PROGRAMS / "driver_files.py")
    assert (result.returncode, result.stdout) == (0, ""), output_of(result)


def test_nvidia_smi(host, runc, target, response):
    result = runc.run(response, "nvidia-smi", "-L")
    assert not result.returncode, output_of(result)
    assert [gpu.uuid for gpu in host.gpus if gpu.uuid in result.stdout] == [target.gpu_uuid]
    assert target.device_id in result.stdout


def test_ptx_jit(host, runc, response):
    cuda_output(runc.run(response, host.python, PROGRAMS / "ptx_jit.py"))


def test_gcc_links_libcuda(runc, response):
    if not shutil.which("gcc"):
        not_applicable("this machine has no gcc")
    script = 'printf %s "$1" | gcc -x c -o /linked - -lcuda && /linked'
    cuda_output(runc.run(response, "sh", "-c", script, "sh", LINKED_WITH_CUDA))


def test_find_library(host, runc, response):
    if not (shutil.which("objdump") and (shutil.which("gcc") or shutil.which("ld"))):
        not_applicable("this machine has no linker and objdump, which Python asks after ldconfig")
    result = runc.run(response, host.python, "-c", FIND_CUDA)
    assert result.stdout.strip() == "libcuda.so.1", output_of(result)


def test_ldconfig_lists_libcuda(runc, response):
    result = runc.run(response, "ldconfig", "-p")
    assert "libc.so.6" in result.stdout, output_of(result)
    if "libcuda.so.1" not in result.stdout:
        pytest.xfail("gpulet does not rewrite an image's loader cache; see docs/status.md")


@pytest.fixture(scope="module")
def results(host, runc, target, response):
    """Each program's result in a container and, if it failed there, its result on the host."""

    def environment(folder):
        return ENVIRONMENT | {name: str(host.scratch / folder / name) for name in CACHES}

    def run(script, name):
        command = (host.python, PROGRAMS / script, name)
        inside = runc.run(response, *command, env=environment("inside"), seconds=PROGRAM_SECONDS)
        if not inside.returncode:
            return inside, None
        env = environment("outside") | {"CUDA_VISIBLE_DEVICES": target.device_id}
        return inside, host.run(*command, env=env, seconds=seconds_left(PROGRAM_SECONDS))

    with ThreadPoolExecutor(4) as pool:
        yield {name: pool.submit(run, *program) for name, program in FRAMEWORKS.items()}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_program(results, record_property, name):
    inside, on_host = results[name].result()
    record_property("output", output_of(inside))
    if not inside.returncode:
        return
    record_property("outputOnHost", output_of(on_host))
    if on_host.returncode == NOT_INSTALLED:
        not_applicable(on_host.stdout.strip())
    assert on_host.returncode, f"it works on the host, but not in a container: {output_of(inside)}"
    skip_on_stub()
    not_checked("it is installed, but fails on the host too; the report has its output")
