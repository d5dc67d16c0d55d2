"""Keeps a value in step with a file that a setting names."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from gpulet.agent.kept_record import KeptRecord
from gpulet.config.sources import DiskFiles, StoredFiles, refuse_pipe
from gpulet.errors import InputError
from gpulet.store.last_good import Copy, LastGood, load_last_good
from gpulet.system.files import file_revision
from gpulet.system.logs import Notice
from gpulet.system.tasks import off_loop

log = logging.getLogger(__name__)

MAX_NOTES_LOGGED = 100


class Noted(Protocol):
    @property
    def notes(self) -> tuple[str, ...]: ...


T = TypeVar("T", bound=Noted)
Load = Callable[[Path, DiskFiles, Callable[[Path], None]], T]
"""Given the path, what to read it with, and a function to call with any further file."""


class Watched(Generic[T]):
    """The value of a file. A bad file is a `problem`, and leaves the last good `value` in force.

    With `copy_path`, the last good file is stored there and outlasts a restart.
    """

    def __init__(self, path: str | None, load: Load[T], copy_path: Path | None = None) -> None:
        self._path, self._load = path, load
        self._revisions: dict[Path, object] = {}
        self._refreshing = asyncio.Lock()
        self._notice = Notice(log)
        self._stored = KeptRecord(copy_path, load_last_good(copy_path)) if copy_path else None
        self.problem: str | None = None
        self.value: T | None = None
        """`None` until a file has been read, and when none is named."""
        self._take(*self._read())

    @property
    def has_copy(self) -> bool:
        return bool(self._stored and self._stored.value and self._stored.value.copies)

    def kept(self) -> contextlib.AbstractAsyncContextManager[None]:
        """For the job that refreshes it to run in, which stores the copy."""
        return self._stored.kept() if self._stored else contextlib.nullcontext()

    async def refresh(self, path: str | None) -> bool:
        """Tells whether there is a new value."""
        async with self._refreshing:
            if path == self._path and (not path or await off_loop(self._is_untouched)):
                return False
            self._path, earlier = path, self.value
            self._take(*await off_loop(self._read))
            return self.value is not earlier

    def drop_unused_copy(self) -> None:
        """For when the config is known. A file that is named again later must not revive it."""
        if not self._path and self._stored and self.has_copy:
            self._stored.set(LastGood(1))

    def _is_untouched(self) -> bool:
        return all(file_revision(file) == seen for file, seen in self._revisions.items())

    def _take(self, value: T | None, copy: Copy | None, error: InputError | None) -> None:
        self.value = value
        keeping = "keeping the last good file: " if value else ""
        self.problem = f"{keeping}{error}" if error else None
        self._notice.report(self.problem, logging.ERROR)
        if copy and self._stored:
            self._stored.set(LastGood(1, (copy,)))

    def _read(self) -> tuple[T | None, Copy | None, InputError | None]:
        """Blocks. The value to use, the copy to store, and why the file was refused."""
        self._revisions = {}
        if not self._path:
            return None, None, None
        files = DiskFiles()
        try:
            self._watch(Path(self._path))
            value = self._load(Path(self._path), files, self._watch)
        except InputError as error:
            return self.value or self._from_copy(), None, error
        log.info("loaded %s", self._path)
        for note in value.notes[:MAX_NOTES_LOGGED]:
            log.warning("%s", note)
        return value, Copy(self._path, files.texts), None

    def _from_copy(self) -> T | None:
        stored = self._stored and self._stored.value
        for copy in stored.copies if stored else ():
            with contextlib.suppress(InputError):
                return self._load(Path(copy.file or ""), StoredFiles(copy.texts), lambda _: None)
        return None

    def _watch(self, path: Path) -> None:
        self._revisions[path] = file_revision(path)
        try:
            refuse_pipe(path)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
