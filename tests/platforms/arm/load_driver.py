"""Run on Arm: admits a pod, makes its mounts in this root, and loads the driver by name."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

from gpulet.demo.rig import open_rig

LOAD = """
import ctypes
version = ctypes.c_int()
ctypes.CDLL("libnvidia-ml.so.1")
ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
print(version.value)
"""


def load():
    return subprocess.run([sys.executable, "-c", LOAD], capture_output=True, text=True).stdout


def mount(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        target.mkdir(exist_ok=True)
    else:
        target.touch()
    subprocess.run(["mount", "--bind", source, target], check=True)


async def main():
    async with open_rig() as rig:
        await rig.kubelet.start()
        rig.start_agent("--simulate", "h100x8")
        await rig.kubelet.until(lambda: len(rig.kubelet.healthy()) == 8, 300)
        mounts = (await rig.kubelet.admit("trainer", 1)).reply.mounts
        before = load()
        for each in mounts:
            mount(Path(each.host_path), Path(each.container_path))
        paths = [each.container_path for each in mounts]
        print(json.dumps({"before": before, "after": load(), "paths": paths}))


asyncio.run(main())
