"""Spares a poll from repeating costly work."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Remembered(Generic[T]):
    """A result that holds until its revision changes. A failure is not remembered."""

    def __init__(self) -> None:
        self._last: tuple[object, T] | None = None

    def get(self, revision: object, compute: Callable[[], T]) -> T:
        if self._last is None or self._last[0] != revision:
            self._last = (revision, compute())
        return self._last[1]
