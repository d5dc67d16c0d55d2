"""From `helm install` to allocatable GPUs, on a node that has the image. It runs inside the lab."""

import json
import os
import time
from collections.abc import AsyncIterator

from bench.figure import Figure
from bench.lab import CHECKOUT, run, samples_from_lab

ROUNDS = 7
GPUS = 8


async def measure() -> AsyncIterator[Figure]:
    if samples := await samples_from_lab(__name__):
        yield Figure("helm install to GPUs allocatable", samples["install"], "s", 5)


def wait_for_gpus(count: int) -> None:
    condition = rf"--for=jsonpath={{.status.allocatable.nvidia\.com/gpu}}={count}"
    run("kubectl", "wait", condition, f"node/{os.environ['NODE_NAME']}")


def seconds_to_install(state_dir: str) -> float:
    values = f"simulate=h100x8,hostPaths.stateDir={state_dir}"
    started = time.perf_counter()
    run("helm", "install", "gpulet", CHECKOUT / "deploy/chart", "--set", values)
    wait_for_gpus(GPUS)
    seconds = time.perf_counter() - started
    run("helm", "uninstall", "gpulet", "--wait", "--cascade=foreground")
    wait_for_gpus(0)
    return seconds


if __name__ == "__main__":
    run("load-gpulet")
    samples = [seconds_to_install(f"/var/lib/gpulet/{round}") for round in range(ROUNDS)]
    print(json.dumps({"install": samples}))
