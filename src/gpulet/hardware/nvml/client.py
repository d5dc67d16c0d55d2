"""The agent's end of an NVML worker: every call has a deadline, and nothing waits for an exit."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

import msgspec

from gpulet.hardware.nvml.messages import Failed, Reply, Report, Request
from gpulet.model.hardware import XidEvent

MAX_STUCK_WORKERS = 3

R = TypeVar("R", bound=Reply)


class NvmlError(Exception):
    """NVML answered with an error code."""

    def __init__(self, failure: Failed) -> None:
        super().__init__(failure.text)
        self.code = failure.code


class WorkerLost(Exception):
    """NVML did not answer, and the worker is of no further use."""


class WorkerHung(WorkerLost):
    pass


class Worker(asyncio.Protocol):
    _decoder = msgspec.json.Decoder(Report)

    def __init__(self, on_xid: Callable[[XidEvent], None], on_exit: Callable[[], None]) -> None:
        self._on_xid = on_xid
        self._on_exit = on_exit
        self._received = b""
        self._reply: asyncio.Future[Reply | None] | None = None
        self._transport: asyncio.Transport | None = None
        self.usable = True
        self._socket, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), str(os.getpid())]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpulet.hardware.nvml.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    async def ask(self, request: Request, expected: type[R], deadline_seconds: float) -> R:
        loop = asyncio.get_running_loop()
        if self.usable and self._transport is None:
            self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket)
        reply = None
        if self.usable and self._transport:
            self._reply = loop.create_future()
            self._transport.write(msgspec.json.encode(request) + b"\n")
            await asyncio.wait([self._reply], timeout=deadline_seconds)
            if not self._reply.done():
                self.abandon()
                raise WorkerHung(f"NVML gave no answer in {deadline_seconds:g} s")
            reply = self._reply.result()
        if isinstance(reply, Failed):
            raise NvmlError(reply)
        if not isinstance(reply, expected):
            self.abandon()
            raise WorkerLost("NVML crashed")
        return reply

    def abandon(self) -> None:
        self.usable = False
        self._process.kill()
        (self._transport or self._socket).close()

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def data_received(self, data: bytes) -> None:
        *lines, self._received = (self._received + data).split(b"\n")
        for report in map(self._decoder.decode, lines):
            if isinstance(report, XidEvent):
                self._on_xid(report)
            else:
                self._deliver(report)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deliver(None)
        if self.usable:
            self.abandon()
            self._on_exit()

    def _deliver(self, reply: Reply | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_result(reply)


class Workers:
    """Starts workers and reaps them. A call stuck in the kernel outlives even SIGKILL."""

    def __init__(self, on_xid: Callable[[XidEvent], None], on_exit: Callable[[], None]) -> None:
        self._callbacks = (on_xid, on_exit)
        self._started: list[Worker] = []

    def start(self) -> Worker:
        if self.count_stuck() >= MAX_STUCK_WORKERS:
            raise WorkerHung(f"{MAX_STUCK_WORKERS} NVML workers are stuck in the driver")
        self._started.append(Worker(*self._callbacks))
        return self._started[-1]

    def count_stuck(self) -> int:
        self._started = [worker for worker in self._started if not worker.has_exited]
        return sum(not worker.usable for worker in self._started)

    def abandon_all(self) -> None:
        for worker in self._started:
            worker.abandon()
