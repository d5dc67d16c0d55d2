"""The child process that has NVML loaded: `python -m … AGENT_PID SOCKET_DESCRIPTOR…`.

Each socket has its own thread, so a call that is stuck holds up only those behind it.
"""

import contextlib
import ctypes
import os
import sys
import threading
import types
from collections.abc import Callable

import msgspec

from gpulet.hardware.nvml.messages import Reply, Report, Request

PR_SET_PDEATHSIG, SIGKILL = 1, 9


class Connection:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._sending = threading.Lock()

    def send(self, report: Report) -> None:
        line = msgspec.json.encode(report) + b"\n"
        with self._sending, contextlib.suppress(ConnectionError):
            while line:
                line = line[os.write(self._descriptor, line) :]

    def serve(self, answer: Callable[[Request], Reply]) -> None:
        decoder = msgspec.json.Decoder(Request)
        try:
            with contextlib.suppress(ConnectionError), open(self._descriptor, "rb") as requests:
                for line in requests:
                    self.send(answer(decoder.decode(line)))
        except Exception:
            sys.excepthook(*sys.exc_info())
        os._exit(0)  # NVML's exit handlers can hang too.


def _leave_out_library_search() -> None:
    """pynvml imports `find_library` and never calls it, which costs 1.5 MiB in other modules."""
    stand_in = types.ModuleType("ctypes.util")
    vars(stand_in)["find_library"] = None
    sys.modules.setdefault("ctypes.util", stand_in)


def main(agent_pid: int, *descriptors: int) -> None:
    # A closed socket ends an idle worker; only a signal ends one that is inside the driver.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL)
    if os.getppid() == agent_pid:
        _leave_out_library_search()
        from gpulet.hardware.nvml.session import Session

        first, *others = map(Connection, descriptors)
        session = Session(on_news=first.send)
        for connection in others:
            threading.Thread(target=connection.serve, args=[session.answer]).start()
        first.serve(session.answer)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
