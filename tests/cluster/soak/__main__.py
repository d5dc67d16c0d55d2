"""The soak on three real nodes. Run it inside the lab, or with `make soak-cluster`."""

import argparse
import os
import sys
from pathlib import Path

from .run import ALL_KINDS, soak

KINDS = {kind.replace(" ", "-"): kind for kind in ALL_KINDS}

parser = argparse.ArgumentParser(prog="python -m tests.cluster.soak", description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument(
    "--disruptions", type=int, default=200, help="how many; containerd restarts come on top"
)
parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS, help="kinds of disruption")
parser.add_argument("--logs", type=Path, help="a folder for each node's whole log")
options = parser.parse_args()
if options.disruptions < 1:
    parser.error("--disruptions must be 1 or more")
if "LAB_DIR" not in os.environ:
    parser.error("this needs the lab: run `make soak-cluster`")

report = soak(options.seed, options.disruptions, [KINDS[name] for name in options.only])
print(report)
if options.logs:
    report.write_logs(options.logs)
sys.exit(bool(report.problems))
