"""The chart's pre-upgrade hook: reads config and MIG layout files as the agent would."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from gpulet.cli.output import print_line
from gpulet.config.mig_parted import read_mig_parted
from gpulet.config.resolve import Given
from gpulet.errors import InputError


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", action="append", type=Path, default=[])
    parser.add_argument("--mig-layouts", action="append", type=Path, default=[])
    call = parser.parse_args()
    are_valid = [_is_valid(path, Given().with_file) for path in call.config]
    are_valid += [_is_valid(path, read_mig_parted) for path in call.mig_layouts]
    return 0 if all(are_valid) else InputError.exit_status


def _is_valid(path: Path, read: Callable[[Path], object]) -> bool:
    try:
        read(path)
    except InputError as error:
        print_line(str(error))
        return False
    return True


if __name__ == "__main__":
    sys.exit(main())
