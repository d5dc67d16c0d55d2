"""The DRA checkpoint: which GPUs the scheduler was shown, and what was done for each claim."""

import os
from pathlib import Path

from gpulet.model.dra import Checkpoint
from gpulet.store import CLAIMS_FILE
from gpulet.store.records import (
    DamagedRecord,
    damaged_copies,
    name_for_damaged,
    read_record,
    write_record,
)


class ClaimsFile:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / CLAIMS_FILE
        self._is_damaged = False

    @property
    def problem(self) -> str | None:
        """Lasts until someone has deleted the files that were set aside."""
        kept = list(map(str, damaged_copies(self.path)))
        return (
            "the DRA checkpoint could not be read, so MIG slices cut before then will outlive "
            f"their claims; destroy those once they are free, and delete {', '.join(kept)}"
            if kept
            else None
        )

    def load(self) -> Checkpoint:
        self._is_damaged = False
        try:
            return read_record(self.path, Checkpoint) or Checkpoint(1)
        except DamagedRecord:
            self._is_damaged = os.path.lexists(self.path)
            return Checkpoint(1, is_lost=self._is_damaged)

    def save(self, checkpoint: Checkpoint, *, must_last: bool = True) -> None:
        """With nothing to remember there is no file, and the next agent leaves DRA alone.

        Unless it `must_last`, a loss of power may bring back the checkpoint before it.
        """
        if self._is_damaged:
            # A link, as with a rename a crash could leave no sign that anything was lost.
            name_for_damaged(self.path).hardlink_to(self.path)
            self._is_damaged = False
        if checkpoint == Checkpoint(1):
            self.path.unlink(missing_ok=True)
            return
        write_record(self.path, checkpoint)
        if not must_last:
            return
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
