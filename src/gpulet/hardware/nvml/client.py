"""The agent's end of an NVML worker: every call has a deadline, as has every wait for an exit."""

import asyncio
import collections
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

import msgspec

from gpulet.hardware.nvml.messages import (
    Failed,
    Measure,
    Measured,
    News,
    Ping,
    Reply,
    Report,
    Request,
)
from gpulet.model.usage import Usage

MAX_STUCK_WORKERS = 3
# A busy node can starve a process for a while, however short the deadline of its call.
STALL_SECONDS = 5
PINGS = 5

R = TypeVar("R", bound=Reply)


class NvmlError(Exception):
    """NVML answered with an error code."""

    def __init__(self, failure: Failed) -> None:
        super().__init__(failure.text)
        self.code = failure.code


class WorkerLost(Exception):
    """NVML did not answer, and the worker is of no further use."""


class WorkerHung(WorkerLost):
    """The worker was running, but the call did not return."""


class Channel:
    """A socket to one of the worker's threads, which answers in order."""

    _decoder = msgspec.json.Decoder(Report)

    def __init__(self, on_news: Callable[[News], None], on_end: Callable[[], None]) -> None:
        self._on_news = on_news
        self._on_end = on_end
        self._received = b""
        self._waiting = collections.deque[asyncio.Future[Reply | None]]()
        self._socket, self.far_end = socket.socketpair()
        self._socket.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._receive)

    def send(self, request: Request) -> asyncio.Future[Reply | None]:
        """The reply, or `None` if the worker is gone."""
        reply = self._loop.create_future()
        try:
            self._socket.sendall(msgspec.json.encode(request) + b"\n")
        except OSError:
            reply.set_result(None)
        else:
            self._waiting.append(reply)
        return reply

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._socket.close()
        while self._waiting:
            self._waiting.popleft().set_result(None)

    def _receive(self) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._socket.recv(1 << 16)
        if not data:
            self._on_end()
        *lines, self._received = (self._received + data).split(b"\n")
        for report in map(self._decoder.decode, lines):
            if isinstance(report, News):
                self._on_news(report)
            else:
                self._waiting.popleft().set_result(report)


class Worker:
    def __init__(self, on_news: Callable[[News], None], on_exit: Callable[[], None]) -> None:
        self._on_exit = on_exit
        self.usable = True
        self._channels = [Channel(on_news, self._ended) for _ in range(3)]
        self._polls, self._pulse, self._usage = self._channels
        descriptors = [channel.far_end.fileno() for channel in self._channels]
        arguments = map(str, [os.getpid(), *descriptors])
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpulet.hardware.nvml.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"MALLOC_ARENA_MAX": "1"},  # Not one for each thread.
                pass_fds=descriptors,
                start_new_session=True,
            )
        except OSError as error:
            self._close()
            raise WorkerLost(f"cannot start a process for NVML: {error.strerror}") from error
        finally:
            for channel in self._channels:
                channel.far_end.close()

    async def ask(self, request: Request, expected: type[R], deadline_seconds: float) -> R:
        answer = self._polls.send(request)
        if not await self._comes(answer, deadline_seconds):
            self.abandon()
            raise WorkerHung(f"NVML gave no answer in {deadline_seconds:g} s")
        reply = answer.result()
        if isinstance(reply, Failed):
            raise NvmlError(reply)
        if not isinstance(reply, expected):
            self.abandon()
            raise WorkerLost("NVML crashed")
        return reply

    async def measure(self, request: Measure) -> dict[str, Usage]:
        """Nothing if the worker does not answer, which is for the polls to deal with."""
        answer = self._usage.send(request)
        await asyncio.wait([answer], timeout=2 * request.seconds)
        reply = answer.result() if answer.done() else None
        return reply.usage if isinstance(reply, Measured) else {}

    def abandon(self) -> None:
        self.usable = False
        self._process.kill()
        self._close()

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    async def _comes(self, answer: asyncio.Future[Reply | None], seconds: float) -> bool:
        """The time counts only while the worker answers pings, so is not stopped or starved."""
        patience = max(seconds, STALL_SECONDS)
        for pings_left in range(PINGS, -1, -1):
            await asyncio.wait([answer], timeout=seconds / (PINGS + 1))
            if answer.done() or not pings_left:
                break
            ping = self._pulse.send(Ping())
            await asyncio.wait([ping], timeout=patience)
            if not ping.done():
                self.abandon()
                raise WorkerLost(f"NVML's process stood still for {patience:g} s")
        return answer.done()

    def _close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _ended(self) -> None:
        self.abandon()
        self._on_exit()


class Workers:
    """Starts workers and reaps them. A call stuck in the kernel outlives even SIGKILL."""

    def __init__(self, on_news: Callable[[News], None], on_exit: Callable[[], None]) -> None:
        self._callbacks = (on_news, on_exit)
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

    async def exits(self, seconds: float) -> None:
        """Gives abandoned workers this long to be gone, and their hold on the driver with them."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(seconds, STALL_SECONDS)):
                while self.count_stuck():
                    await asyncio.sleep(0.01)
