"""The child process that has NVML loaded: `python -m … AGENT_PID SOCKET_DESCRIPTOR…`.

Each socket has its own thread, so a call that is stuck holds up only those behind it.
"""

import contextlib
import ctypes
import os
import sys
import threading

import msgspec

from gpulet.hardware.nvml.messages import Report, Request
from gpulet.hardware.nvml.session import Session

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

    def serve(self, session: Session) -> None:
        decoder = msgspec.json.Decoder(Request)
        try:
            with contextlib.suppress(ConnectionError), open(self._descriptor, "rb") as requests:
                for line in requests:
                    self.send(session.answer(decoder.decode(line)))
        except Exception:
            sys.excepthook(*sys.exc_info())
        os._exit(0)  # NVML's exit handlers can hang too.


def main(agent_pid: int, *descriptors: int) -> None:
    # A closed socket ends an idle worker; only a signal ends one that is inside the driver.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL)
    if os.getppid() == agent_pid:
        first, *others = map(Connection, descriptors)
        session = Session(on_news=first.send)
        for connection in others:
            threading.Thread(target=connection.serve, args=[session]).start()
        first.serve(session)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
