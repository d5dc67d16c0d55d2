"""The whole `gpulet doctor` process on a large cluster that is full, with pods waiting."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

from bench.figure import Figure
from bench.large_cluster import PENDING_SHAPES, PODS_PER_NODE, serving_cluster
from bench.processes import environment_in

NODE_COUNTS = (500, 5000)
TARGET_SECONDS, TARGET_MIB = 20, 300
# A child's peak memory starts at its parent's, so the parent must be smaller than this process.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


def run_doctor(folder: Path, *target: str, findings: int) -> tuple[float, float]:
    """Its seconds and its peak MiB."""
    flags = ["--json", f"--kubeconfig={folder}/kubeconfig"]
    command = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "gpulet", "doctor", *flags]
    started = time.perf_counter()
    done = subprocess.run([*command, *target], env=environment_in(folder), capture_output=True)
    seconds = time.perf_counter() - started
    found = json.loads(done.stdout)["findings"]
    assert [each["id"] for each in found] == ["pending-in-use"] * findings, found[:1]
    return seconds, int(done.stderr.split()[-1]) / 1024


async def measure() -> AsyncIterator[Figure]:
    for count in NODE_COUNTS:
        with serving_cluster(count) as kubeconfig, tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "kubeconfig").write_text(kubeconfig)
            runs = {
                "doctor": run_doctor(folder, findings=PENDING_SHAPES),
                "doctor POD": run_doctor(folder, "pending-0", findings=1),
            }
        for command, (seconds, memory) in runs.items():
            name = f"{command}, {count:,} nodes, {count * PODS_PER_NODE:,} pods"
            yield Figure(name, [seconds], "s", TARGET_SECONDS)
            yield Figure(f"{name}: peak memory", [memory], "MiB", TARGET_MIB)
