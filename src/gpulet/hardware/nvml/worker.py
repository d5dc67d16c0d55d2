"""The child process that has NVML loaded: `python -m … SOCKET_DESCRIPTOR AGENT_PID`."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading

import msgspec

from gpulet.hardware.nvml.messages import Report, Request
from gpulet.hardware.nvml.session import Session

PR_SET_PDEATHSIG = 1


def serve(connection: socket.socket) -> None:
    sending = threading.Lock()

    def send(report: Report) -> None:
        with sending:
            connection.sendall(msgspec.json.encode(report) + b"\n")

    session = Session(on_xid=send)
    decoder = msgspec.json.Decoder(Request)
    for line in connection.makefile("rb"):
        send(session.answer(decoder.decode(line)))


def main(descriptor: int, agent_pid: int) -> None:
    # A closed socket ends an idle worker; only a signal ends one that is inside the driver.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == agent_pid:
        with contextlib.suppress(ConnectionError):
            serve(socket.socket(fileno=descriptor))
    os._exit(0)  # NVML's exit handlers can hang too.


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
