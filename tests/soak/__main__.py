"""The long soak, on several seeds at once."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.soak.disk import can_mount_privately
from tests.soak.launch import NO_FULL_DISK, run_seed

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
parser.add_argument("--seeds", type=int, default=20, help="how many")
parser.add_argument("--first", type=int, default=1, help="the first seed")
parser.add_argument("--jobs", type=int, default=7, help="how many run at once")
parser.add_argument("--storms", type=int, default=2, help="for each seed")
parser.add_argument("--seconds", type=int, default=40, help="over which a storm's faults begin")
options = parser.parse_args()

if not (can_mount := can_mount_privately()):
    print(NO_FULL_DISK)


def passes(seed):
    result = run_seed(seed, storms=options.storms, seconds=options.seconds, can_mount=can_mount)
    print(result.stdout, end="", flush=True)
    return result.returncode == 0


seeds = range(options.first, options.first + options.seeds)
with ThreadPoolExecutor(options.jobs) as pool:
    failed = [
        seed for seed, passed in zip(seeds, pool.map(passes, seeds), strict=True) if not passed
    ]
print(f"{len(seeds) - len(failed)} of {len(seeds)} seeds passed")
if failed:
    sys.exit(f"to repeat one: python -m tests.soak --first {failed[0]} --seeds 1")
