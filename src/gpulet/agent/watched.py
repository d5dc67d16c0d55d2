"""Keeps a value in step with a file that a setting names."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from gpulet.errors import InputError
from gpulet.system.files import file_revision
from gpulet.system.logs import Notice
from gpulet.system.tasks import off_loop

log = logging.getLogger(__name__)


class Noted(Protocol):
    @property
    def notes(self) -> tuple[str, ...]: ...


T = TypeVar("T", bound=Noted)


class Watched(Generic[T]):
    """A bad file raises `InputError` at first. Later it is a `problem`, and `value` stays.

    `load` is given the path, and a function to call with any further file that it reads.
    """

    def __init__(self, path: str | None, load: Callable[[Path, Callable[[Path], None]], T]) -> None:
        self._path, self._load = path, load
        self._revisions: dict[Path, object] = {}
        self._notice = Notice(log)
        self.problem: str | None = None
        self.value = self._read()
        """`None` until a file has been read, and when none is named."""

    async def refresh(self, path: str | None) -> bool:
        """Tells whether there is a new value."""
        is_untouched = all(file_revision(file) == seen for file, seen in self._revisions.items())
        if path == self._path and is_untouched:
            return False
        self._path = path
        try:
            self.value, self.problem = await off_loop(self._read), None
        except InputError as error:
            self.problem = f"keeping the last good file: {error}" if self.value else str(error)
        self._notice.report(self.problem, logging.ERROR)
        return self.problem is None

    def _read(self) -> T | None:
        self._revisions = {}
        if not self._path:
            return None
        self._watch(Path(self._path))
        value = self._load(Path(self._path), self._watch)
        log.info("loaded %s", self._path)
        for note in value.notes:
            log.warning("%s", note)
        return value

    def _watch(self, path: Path) -> None:
        self._revisions[path] = file_revision(path)
