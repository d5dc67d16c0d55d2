"""Gives a seed a process of its own, and where it can a mount namespace."""

import subprocess
import sys
from pathlib import Path

from tests.soak.disk import PRIVATE_MOUNTS

NO_FULL_DISK = "the state disk is never filled, since `unshare --mount` needs root"


def run_seed(seed, *, storms, seconds, can_mount, is_short=False):
    command = [sys.executable, "-m", "tests.soak.run", str(seed), str(storms), str(seconds)]
    command += ["--short"] * is_short
    return subprocess.run(
        [*PRIVATE_MOUNTS, *command, "--has-private-mounts"] if can_mount else command,
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
