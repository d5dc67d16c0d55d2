"""A state folder on a disk that is small enough to fill."""

import contextlib
import errno
import itertools
import shutil
import subprocess

PRIVATE_MOUNTS = ["unshare", "--mount", "--propagation", "private"]


def can_mount_privately():
    command = [*PRIVATE_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", "/tmp"]
    return bool(shutil.which("unshare")) and not (
        subprocess.run(command, capture_output=True).returncode
    )


@contextlib.contextmanager
def small_disk(rig):
    """Only for a process that was started through `PRIVATE_MOUNTS`."""
    _mount(rig.state_dir, "size=2m,nr_inodes=600")
    try:
        _mount(rig.node.root, "size=64m")  # The simulated hardware is not on that disk.
        yield
    finally:
        subprocess.run(["umount", "--lazy", rig.state_dir], check=True)


@contextlib.contextmanager
def filled(state_dir, *, inodes_too):
    ballast = state_dir / "ballast"
    ballast.mkdir()
    with _until_full(), (ballast / "blocks").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    with _until_full():
        for number in itertools.count() if inodes_too else ():
            (ballast / str(number)).touch()
    try:
        yield
    finally:
        shutil.rmtree(ballast)


def _mount(folder, options):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)


@contextlib.contextmanager
def _until_full():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
