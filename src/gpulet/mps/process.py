"""A process that may outlive this program, and be recognised by its next run."""

import contextlib
import os
import signal
import time

from gpulet.model.base import Value
from gpulet.system.files import read_if_present, state_and_start


class Process(Value, frozen=True):
    """The leader of a process group. Its start time and boot tell it from a reuse of its ID."""

    pid: int
    start_ticks: int
    boot_id: str | None

    def is_running(self) -> bool:
        return _look_up(self.pid) == (self, True)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(0.02)

    def kill_group(self) -> None:
        """Only for a process seen running moments ago, as its group may be all that is left."""
        if _look_up(self.pid)[0] in (self, None):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)


def find_process(pid: int) -> Process | None:
    return _look_up(pid)[0]


def _look_up(pid: int) -> tuple[Process | None, bool]:
    """The process with this ID, and whether it has yet to exit."""
    if not (found := state_and_start(read_if_present(f"/proc/{pid}/stat"))):
        return None, False
    state, ticks = found
    boot_id = read_if_present("/proc/sys/kernel/random/boot_id")
    return Process(pid, ticks, boot_id), state not in "ZX"
