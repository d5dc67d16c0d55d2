"""The stable mount sources that stored Allocate replies point at.

The kubelet replays a reply whenever a container restarts, and containerd makes a folder of a
mount source that is missing. So nothing here is ever deleted, and a link whose file is gone
is pointed at an empty one.
"""

import os
from collections.abc import Callable
from pathlib import Path

from gpulet.model.edits import LinkFolder
from gpulet.system.files import file_revision, list_if_present, write_file, write_link

LINKED_FOLDERS = ("lib", "files")


class DriverLinks:
    def __init__(self, state_dir: Path) -> None:
        # Pods hold these paths, so a different layout would need a folder of its own.
        self.folder = state_dir / "driver" / "v1"
        self._empty = self.folder / "empty"

    def update(self, wanted: LinkFolder) -> None:
        for name, text in wanted.generated.items():
            write_file(self.folder / name, text.encode())
        for name, target in (wanted.links | wanted.aliases).items():
            write_link(self.folder / name, target)
        self._retire(lambda name, _: name not in wanted.links)

    def revision(self) -> object:
        """Changes when an entry is added, replaced or deleted."""
        return [file_revision(self.folder / name) for name in list_if_present(self.folder)]

    def retire_missing(self, exists_on_host: Callable[[str], bool]) -> None:
        """For when there is no driver to point at."""
        self._retire(lambda _, target: not (target and exists_on_host(target)))

    def _retire(self, is_obsolete: Callable[[str, str], bool]) -> None:
        for top in LINKED_FOLDERS:
            for name in (f"{top}/{name}" for name in list_if_present(self.folder / top)):
                link = self.folder / name
                if is_obsolete(name, os.readlink(link) if link.is_symlink() else ""):
                    write_file(self._empty, b"")
                    write_link(link, str(self._empty))
