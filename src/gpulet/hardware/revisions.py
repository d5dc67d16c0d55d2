"""Cheap signs of change, which spare a poll from repeating costly work."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


def file_revision(path: str) -> object:
    """A folder's changes when a name in it comes or goes."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


class Remembered(Generic[T]):
    """A result that holds until its revision changes. A failure is not remembered."""

    def __init__(self) -> None:
        self._last: tuple[object, T] | None = None

    def get(self, revision: object, compute: Callable[[], T]) -> T:
        if self._last is None or self._last[0] != revision:
            self._last = (revision, compute())
        return self._last[1]
