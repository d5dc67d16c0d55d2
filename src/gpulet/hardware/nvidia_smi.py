"""Runs the driver's `nvidia-smi`, for what NVML has no public call for."""

from collections.abc import Sequence

from gpulet.errors import GpuletError
from gpulet.hardware.driver.search import find_driver
from gpulet.hardware.machine import DriverUnavailable, Machine
from gpulet.hardware.programs import ProgramError, run_program


def run_nvidia_smi(machine: Machine, arguments: Sequence[str], seconds: float) -> None:
    """Blocks."""
    try:
        installation = find_driver(machine)
        program = installation.files.programs.get("nvidia-smi")
        if program is None:
            raise GpuletError(
                f"the driver under {installation.root.on_host} has no nvidia-smi; "
                "install the driver's utilities"
            )
        # By file, since NVML's folder may also hold another system's libc.
        environment = {"LD_PRELOAD": ":".join(installation.nvml)}
        run_program([installation.seen(program), *arguments], environment, seconds)
    except (DriverUnavailable, ProgramError) as error:
        raise GpuletError(" ".join(str(error).split())) from error
