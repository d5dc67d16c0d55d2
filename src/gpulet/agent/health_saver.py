"""Brings the health ledger to disk in the background, and keeps trying if it cannot."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from gpulet.store.health import HealthFile, Ledger
from gpulet.system.logs import Notice
from gpulet.system.tasks import Alarm, off_loop

log = logging.getLogger(__name__)

RETRY_SECONDS = 2
# Turns a flood of XIDs into a few writes a second.
PAUSE_SECONDS = 0.1
PATIENCE_SECONDS = 3


class HealthSaver:
    def __init__(self, state_dir: Path, ledger: Callable[[], Ledger]) -> None:
        self._file = HealthFile(state_dir)
        self._ledger = ledger
        self._alarm = Alarm()
        self._writing = asyncio.Lock()
        self._failure: str | None = None
        self._notice = Notice(log)
        self.saved = self._file.load()
        if damage := self._file.problem:
            log.error("%s", damage)

    @property
    def problem(self) -> str | None:
        return "; ".join(filter(None, [self._file.problem, self._failure])) or None

    def expect_change(self) -> None:
        self._alarm.ring()

    async def flush(self) -> bool:
        """Whether the ledger reached the disk soon enough to wait for."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._save()), PATIENCE_SECONDS)
        return self.saved == self._ledger()

    async def run(self) -> None:
        try:
            while True:
                await self._alarm.sleep(0 if self._failure else None)
                await asyncio.shield(self._save())
                await asyncio.sleep(RETRY_SECONDS if self._failure else PAUSE_SECONDS)
        finally:
            await self.flush()

    async def _save(self) -> None:
        async with self._writing:
            ledger = self._ledger()
            try:
                if ledger != self.saved:
                    await off_loop(lambda: self._file.save(ledger))
                self.saved, self._failure = ledger, None
            except OSError as error:
                self._failure = (
                    f"cannot store the GPUs' health in {self._file.path}: {error.strerror}; "
                    "until that is mended, a restart of the agent forgets the latest verdicts"
                )
            self._notice.report(self._failure)
