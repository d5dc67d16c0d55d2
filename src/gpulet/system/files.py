"""Reads files that may be missing, and writes them so that no reader sees a part."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

START_FIELD = 19


def make_folder(path: Path) -> None:
    """Creates a folder and its parents, open to any user whatever the umask."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        path.chmod(0o755)


def write_file(path: Path, content: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    """Leaves a file that already has this content alone."""
    with contextlib.suppress(OSError):
        if not path.is_symlink() and path.read_bytes() == content:
            return
    with replacing(path) as temporary, temporary.open("wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def write_link(path: Path, target: str) -> None:
    with contextlib.suppress(OSError):
        if os.readlink(path) == target:
            return
    with replacing(path) as temporary:
        temporary.symlink_to(target)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden name to create, which then takes the place of `path`."""
    make_folder(path.parent)
    temporary = path.with_name(f".{os.urandom(4).hex()}")
    try:
        yield temporary
        if path.is_dir() and not path.is_symlink():
            path.rmdir()  # A runtime leaves an empty one where a mount source was missing.
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def read_if_present(path: str | Path) -> str | None:
    """For the small files of procfs and sysfs, any of which a given kernel may lack."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        return None


def state_and_start(stat: str | None) -> tuple[str, int] | None:
    """A process's state, and its start in ticks since the boot, from /proc/PID/stat's text."""
    fields = (stat or "").rpartition(")")[2].split()  # Its name may hold spaces and brackets.
    return (fields[0], int(fields[START_FIELD])) if len(fields) > START_FIELD else None


def list_if_present(path: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def file_revision(path: str | Path) -> object:
    """Differs whenever the file, or what a link to it leads to, may have changed."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
