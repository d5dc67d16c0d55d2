"""Finds NVIDIA's MIG manager, which acts on the same label."""

from gpulet.hardware.machine import Machine
from gpulet.hardware.processes import program_name
from gpulet.system.files import list_if_present

PROGRAM = "nvidia-mig-manager"


def find_rival(machine: Machine, last_seen: str | None = None) -> str | None:
    """Its process ID. Blocks, but barely while the one that was `last_seen` is still there."""
    if last_seen and program_name(machine, last_seen) == PROGRAM:
        return last_seen
    names = list_if_present(machine.host.seen("proc")) or list_if_present(machine.proc)
    return next((n for n in names if n.isdecimal() and program_name(machine, n) == PROGRAM), None)


def rival_text(pid: str) -> str:
    return f"NVIDIA's {PROGRAM} runs on this node, as process {pid}"
