"""Tells the driver's own programs from the others that use a GPU."""

from gpulet.hardware.machine import Machine
from gpulet.system.files import read_if_present

MPS_SERVER = "nvidia-cuda-mps-server"


def is_mps_server(machine: Machine, pid: int) -> bool:
    """It works on behalf of its clients, from a pod that holds no GPU."""
    command = read_if_present(machine.proc / str(pid) / "cmdline") or ""
    return command.partition("\0")[0].rpartition("/")[2] == MPS_SERVER
