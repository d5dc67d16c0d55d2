"""Spares a call the work that the last one did."""

from collections.abc import Callable
from typing import Generic, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")


class Memo(Generic[T, *Arguments]):
    """Remembers a pure function's last result. Its arguments need not be hashable."""

    def __init__(self, function: Callable[[*Arguments], T]) -> None:
        self._function = function
        self._last: tuple[object, T] | None = None

    def __call__(self, *arguments: *Arguments) -> T:
        last = self._last
        result = last[1] if last and last[0] == arguments else self._function(*arguments)
        # Equal arguments are kept too: the next comparison is then one of identity.
        self._last = arguments, result
        return result
