"""Asks NVML about every GPU, in such a way that one bad GPU costs only itself."""

import asyncio
import contextlib
from dataclasses import dataclass

from msgspec.structs import replace

from gpulet.hardware.machine import DriverUnavailable
from gpulet.hardware.nvml.client import NvmlError, Worker, WorkerHung, WorkerLost, Workers
from gpulet.hardware.nvml.messages import Describe, Described, Open, Opened, Return
from gpulet.model.hardware import MAX_GPUS, Gpu, Link

DRIVER_REMEDIES: dict[int, str] = {
    Return.DRIVER_NOT_LOADED: "load the nvidia kernel module",
    Return.VERSION_MISMATCH: "the kernel module and the libraries differ in version, so reboot",
    Return.NO_PERMISSION: "run the agent as root, in a privileged container",
}
DRIVER_ERRORS = {Return.UNINITIALIZED, Return.DRIVER_NOT_LOADED, Return.VERSION_MISMATCH}


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    poll: float = 2
    # Without persistence mode, initialising NVML boots every GPU.
    open_deadline: float = 60
    gpu_deadline: float = 8
    first_retry: float = 2
    last_retry: float = 20


@dataclass(frozen=True)
class Findings:
    system: Opened
    gpus: list[Gpu]
    silent: dict[int, str]
    """Why each of the other GPUs gave no answer, by index."""


class Survey:
    def __init__(self, workers: Workers, timing: Timing) -> None:
        self._workers = workers
        self._timing = timing
        self._worker: Worker | None = None
        self._system: Opened | None = None
        self._answered: set[int] = set()
        self._retries: dict[int, asyncio.Task[None]] = {}
        self.quarantined: dict[int, str] = {}
        """GPUs that took a worker down. Only a disposable worker may ask them again."""

    def let_go(self) -> None:
        """Ends the worker, so that the next survey loads NVML afresh."""
        if self._worker:
            self._worker.abandon()

    def close(self) -> None:
        for retry in self._retries.values():
            retry.cancel()
        self._workers.abandon_all()

    async def take(self, library: Open) -> Findings:
        """Raises `WorkerLost` if the survey must start over, which leaves any culprit out."""
        if self._worker is None or not self._worker.usable:
            self._worker, self._system, self._answered = self._workers.start(), None, set()
        self._system = self._system or await self._open(self._worker, library)
        described, silent = [], {}
        for index in range(self._system.gpu_count):
            if index in self.quarantined:
                silent[index] = self.quarantined[index]
                continue
            try:
                described.append(await self._describe(self._worker, index))
                self._answered.add(index)
            except NvmlError as error:
                if error.code in DRIVER_ERRORS:
                    self.let_go()
                    raise _unavailable(error) from error
                silent[index] = str(error)
            except WorkerLost as error:
                # A worker can be killed from outside; a fresh one that dies on this GPU was not.
                if isinstance(error, WorkerHung) or index not in self._answered:
                    self.quarantined[index] = str(error)
                    self._retries[index] = asyncio.create_task(self._retry(library, index))
                raise
        return Findings(self._system, _with_links(described), silent)

    async def _open(self, worker: Worker, library: Open) -> Opened:
        try:
            system = await worker.ask(library, Opened, self._timing.open_deadline)
        except NvmlError as error:
            raise _unavailable(error) from error
        if system.gpu_count == 0:
            raise DriverUnavailable("the driver finds no GPU; look for NVRM lines in `dmesg`")
        if system.gpu_count > MAX_GPUS:
            raise DriverUnavailable(f"{system.gpu_count} GPUs are over the limit of {MAX_GPUS}")
        return system

    async def _describe(self, worker: Worker, index: int) -> Described:
        return await worker.ask(Describe(index), Described, self._timing.gpu_deadline)

    async def _retry(self, library: Open, index: int) -> None:
        pause = self._timing.first_retry
        while index in self.quarantined:
            await asyncio.sleep(pause)
            pause = min(pause * 2, self._timing.last_retry)
            if self._workers.count_stuck():
                continue  # The call that hung has not come back, so another would hang too.
            with contextlib.suppress(WorkerLost, DriverUnavailable, OSError):
                scout = self._workers.start()
                try:
                    await self._open(scout, library)
                    with contextlib.suppress(NvmlError):  # An error is an answer too.
                        await self._describe(scout, index)
                    del self.quarantined[index]
                finally:
                    scout.abandon()


def _unavailable(error: NvmlError) -> DriverUnavailable:
    remedy = DRIVER_REMEDIES.get(error.code, "check that `nvidia-smi` works on the host")
    return DriverUnavailable(f"NVML does not start: {error}; {remedy}")


def _with_links(described: list[Described]) -> list[Gpu]:
    """Joins what each GPU knows of its own end into links that read the same both ways."""

    def link(a: Described, b: Described) -> Link:
        return Link(
            pcie=a.wiring.pcie.get(b.gpu.uuid) or b.wiring.pcie.get(a.gpu.uuid),
            nvlinks=min(
                a.wiring.nvlinks.get(b.gpu.pci_address or "", 0),
                b.wiring.nvlinks.get(a.gpu.pci_address or "", 0),
            ),
            nvswitch_links=min(a.wiring.nvswitch_links, b.wiring.nvswitch_links),
        )

    return [
        replace(a.gpu, links={b.gpu.uuid: link(a, b) for b in described if b is not a})
        for a in described
    ]
