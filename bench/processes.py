"""What a program costs with all its processes, and the environment in which one is run."""

import contextlib
import os
import time
from pathlib import Path

from gpulet.demo.rig import Rig


def environment_in(folder: Path) -> dict[str, str]:
    """As a rig in that folder has it. None of the caller's settings, cluster or agent is in it."""
    rig = Rig(folder)
    return {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ} | {
        "HOME": str(folder),
        "GPULET_STATE_DIR": str(rig.state_dir),
        "GPULET_HOST_ROOT": str(folder),
        "GPULET_CDI_SPEC_DIR": f"{folder}/cdi",
        "KUBELET_SOCKET": str(rig.kubelet.socket),
        "POD_RESOURCES_SOCKET": str(rig.kubelet.pod_resources_socket),
    }


def resident_mib(pid: int) -> float:
    """Of it and its descendants. A page that several share counts once for each."""
    pages = sum(int(Path(f"/proc/{each}/statm").read_text().split()[1]) for each in _family(pid))
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def cpu_seconds(pid: int) -> float:
    """Of it and its descendants, including those that have ended."""
    seconds = 0.0
    for each in _family(pid):
        # Its CPU clock, as clock_getcpuclockid(3) numbers it. That is finer than /proc's ticks.
        seconds += time.clock_gettime(~each << 3 | 2)
        seconds += (_stat(each, "cutime") + _stat(each, "cstime")) / os.sysconf("SC_CLK_TCK")
    return seconds


def _family(pid: int) -> list[int]:
    parents = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parents[int(folder.name)] = _stat(int(folder.name), "ppid")
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


def _stat(pid: int, field: str) -> int:
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return int(after_name[{"ppid": 1, "cutime": 13, "cstime": 14}[field]])
