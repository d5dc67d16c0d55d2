"""Learns of changes to a folder without polling it."""

import contextlib
import ctypes
import io
import os
import struct
from pathlib import Path

_MODIFY, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x40, 0x80, 0x100, 0x200
ENTRIES = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
CONTENTS = ENTRIES | _MODIFY
_EVENT = struct.Struct("12xI")  # It ends with the padded length of the name that follows.

_libc = ctypes.CDLL(None, use_errno=True)


class FolderWatch:
    """A descriptor that becomes readable on a change. Raises `OSError` if none is left."""

    def __init__(self) -> None:
        self._descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def add(self, folder: Path, changes: int) -> None:
        """Safe to repeat, which picks up a folder that came late or was replaced."""
        _libc.inotify_add_watch(self._descriptor, os.fsencode(folder), changes)

    def fileno(self) -> int:
        return self._descriptor

    def drain(self) -> set[str]:
        """The names of the entries that changed since the last call."""
        names = set()
        with contextlib.suppress(BlockingIOError):
            while True:
                events = io.BytesIO(os.read(self._descriptor, 1 << 16))
                while header := events.read(_EVENT.size):
                    names.add(os.fsdecode(events.read(*_EVENT.unpack(header)).rstrip(b"\0")))
        return names

    def close(self) -> None:
        os.close(self._descriptor)
