"""The device that the tests run programs on."""

from dataclasses import dataclass
from pathlib import Path

from tests.gpu.harness.host import output_of
from tests.gpu.harness.outcomes import not_checked
from tests.gpu.harness.report import REPORT

PROGRAMS = Path(__file__).parents[1] / "programs"
# In a container nvidia-smi lists no process of another container, but it shows their memory.
IDLE_MEMORY_MIB = 1024
STUB_HAS_NO_CUDA = "it needs CUDA, and the stub driver has none"


@dataclass(frozen=True)
class Target:
    """An idle GPU, or a MIG device of one."""

    index: int
    gpu_uuid: str
    resource: str
    device_id: str

    @property
    def is_whole(self):
        return self.device_id == self.gpu_uuid


def why_not_idle(gpu):
    """From nvidia-smi's lines, so that the tests never run a kernel beside someone's work."""
    used = gpu.number("FB Memory Usage/Used")
    if gpu.process_count:
        return f"processes are using it ({gpu.process_count})"
    if isinstance(used, float) and used > IDLE_MEMORY_MIB:
        return f"{used:.0f} MiB of its memory are in use"
    if (mode := gpu.text("Compute Mode")) not in ("Default", None):
        return f"its compute mode is {mode}"
    return None


def skip_on_stub():
    """Called where a case first needs CUDA, so that the stub runs all that comes before."""
    if REPORT["stub"]:
        not_checked(STUB_HAS_NO_CUDA)


def cuda_output(result):
    """What a program that needs CUDA printed. On the stub it must get as far as cuInit."""
    if "cuInit returned 100" in result.stderr:
        skip_on_stub()
    assert not result.returncode, output_of(result)
    return result.stdout
