"""Resets a GPU. NVML has no public call for that, so the driver's `nvidia-smi` does it."""

from gpulet.errors import GpuletError
from gpulet.hardware.driver.installation import Installation
from gpulet.hardware.mps import MpsError, run_program


def reset_gpu(installation: Installation, uuid: str, seconds: float) -> None:
    """Blocks."""
    program = installation.files.programs.get("nvidia-smi")
    if program is None:
        raise GpuletError(
            f"cannot reset {uuid}: the driver under {installation.root.on_host} has no nvidia-smi; "
            "install the driver's utilities"
        )
    # By file, since NVML's folder may also hold another system's libc.
    environment = {"LD_PRELOAD": ":".join(installation.nvml)}
    try:
        run_program([installation.seen(program), "-i", uuid, "--gpu-reset"], environment, seconds)
    except MpsError as error:
        raise GpuletError(f"cannot reset {uuid}: {' '.join(str(error).split())}") from error
