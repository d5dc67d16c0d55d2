"""The shared memory that a daemon and its clients must all have as /dev/shm."""

import contextlib
import ctypes
import os
from pathlib import Path

from gpulet.system.files import make_folder

_CLONE_NEWNS = 0x20000
_NOSUID_NODEV_NOEXEC, _BIND, _RECURSIVE, _SLAVE = 0xE, 0x1000, 0x4000, 0x80000

_libc = ctypes.CDLL(None, use_errno=True)


def prepare_shm(folder: Path) -> None:
    """Mounts a tmpfs once and for good: pods keep the one they were given.

    Its size is the kernel's default, half of RAM. Without privilege it stays a plain folder.
    """
    make_folder(folder)
    if not os.path.ismount(folder):
        folder.chmod(0o1777)
        with contextlib.suppress(PermissionError):
            _mount("shm", folder, "tmpfs", _NOSUID_NODEV_NOEXEC)


def enter_shm(folder: Path) -> None:
    """Makes `folder` the /dev/shm of this process alone, if it has the privilege."""
    with contextlib.suppress(OSError):
        _check(_libc.unshare(_CLONE_NEWNS), folder)
        # Otherwise the next mount would spread to the namespace that this one was copied from.
        _mount("none", Path("/"), "", _RECURSIVE | _SLAVE)
        _mount(str(folder), Path("/dev/shm"), "", _BIND)


def has_shm(pid: int, folder: Path) -> bool:
    try:
        return folder.samefile(f"/proc/{pid}/root/dev/shm")
    except OSError:
        return False


def _mount(source: str, target: Path, kind: str, flags: int) -> None:
    names = os.fsencode(source), bytes(target), kind.encode()
    _check(_libc.mount(*names, ctypes.c_ulong(flags), None), target)


def _check(result: int, path: Path) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
