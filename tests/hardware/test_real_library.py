"""The agent with no simulator: it finds a real shared library and loads it with ctypes."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from gpulet.model.hardware import PcieLevel
from gpulet.sim.elf import Function, shared_library
from gpulet.sim.node import write_tree
from tests.support import gpulet, healthy, mounted, status_when

NVML = "usr/lib64/libnvidia-ml.so.375.26"


def lay_out_driver(root, nvml_functions):
    architecture = platform.machine()
    nodes = {f"dev/{name}": "" for name in ("nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm")}
    libraries = {
        NVML: shared_library("libnvidia-ml.so.1", architecture, nvml_functions),
        "usr/lib64/libcuda.so.375.26": shared_library("libcuda.so.1", architecture, {}),
    }
    write_tree(root, nodes | libraries)
    return [
        "--host-root",
        str(root),
        "--nvidia-driver-root",
        str(root),
        "--container-driver-root",
        str(root),
    ]


@pytest.mark.skipif(not (shutil.which("cc") or os.environ.get("CI")), reason="needs a C compiler")
async def test_a_375_driver_serves_its_gpus_through_the_older_symbols(rig):
    root = rig.folder / "driver"
    flags = lay_out_driver(root, {})
    source = Path(__file__).with_name("stub_nvml.c")
    compile_stub = ["cc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-o", root / NVML]
    subprocess.run([*compile_stub, source], check=True)
    rig.start_agent(*flags, env={"STUB_XID": str(rig.folder / "xid")})

    assert await healthy(rig, 2) == ["GPU-stub-0", "GPU-stub-1"]
    first = (await rig.status()).gpus[0]
    assert (first.minor, first.pci_address, first.memory_bytes) == (1, "00fe:84:00.0", 12 << 30)
    assert first.links["GPU-stub-1"].pcie is PcieLevel.SWITCH
    reply = await rig.kubelet.allocate(["GPU-stub-0"])
    assert {node.container_path: node.host_path for node in reply.devices} == {
        f"/dev/{name}": f"{root}/dev/{name}" for name in ("nvidia1", "nvidiactl", "nvidia-uvm")
    }
    assert mounted(reply)["/usr/lib64/libnvidia-ml.so.1"] == root / NVML

    table = gpulet("status", "--state-dir", rig.state_dir).stdout
    assert r"Tesla M40\x1b[2J\nforged" in table

    (rig.folder / "xid").touch()
    assert await healthy(rig, 1) == ["GPU-stub-0"]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (9, "Driver Not Loaded (NVML error 9); load the nvidia kernel module"),
        (18, "differ in version, so reboot"),
        (77, "NVML error 77"),
    ],
)
async def test_the_return_code_of_a_real_library_becomes_the_reason(rig, code, reason):
    rig.start_agent(*lay_out_driver(rig.folder / "driver", {"nvmlInit_v2": Function(code)}))
    status = await status_when(rig, lambda status: "waiting for the driver" in status.summary)
    assert reason in status.summary
    assert not status.ready
