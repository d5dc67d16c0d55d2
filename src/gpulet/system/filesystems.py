"""Tells which kind of filesystem a folder is on."""

import os
from pathlib import Path

from gpulet.system.files import read_if_present


class Filesystems:
    """The filesystems that this process has mounted, as they were when it was made."""

    def __init__(self) -> None:
        self._types: dict[str, str] = {}
        for line in (read_if_present("/proc/self/mountinfo") or "").split("\n"):
            mount, separator, filesystem = line.partition(" - ")
            if separator:
                self._types[mount.split(" ")[2]] = filesystem.split(" ")[0]

    def type_of(self, folder: str | Path) -> str | None:
        """Such as overlay. Pass a folder: on overlayfs a file may have its layer's number."""
        try:
            number = os.stat(folder).st_dev
        except OSError:
            return None
        return self._types.get(f"{os.major(number)}:{os.minor(number)}")
