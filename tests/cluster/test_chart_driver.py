"""The chart's pod with no simulator: it finds a driver container's libraries and loads them."""

import os
import platform
import stat
from pathlib import Path

import pytest

from gpulet.sim.elf import shared_library

from .harness import kubectl, run, wait_until
from .harness.chart import Release

pytestmark = [
    pytest.mark.skipif(
        os.environ.get("LAB_CONTAINERD") == "1.6", reason="the chart is the same for either runtime"
    ),
    pytest.mark.skipif(Path("/sys/module/nvidia").exists(), reason="a real driver is loaded"),
]

ROOT = Path("/run/nvidia/driver")
STUBS = Path(__file__).parents[1] / "hardware"
VERSION = "375.26"
NVML, CUDA, COMPILER = "libnvidia-ml.so.1", "libcuda.so.1", "libnvidia-ptxjitcompiler.so.1"
PAUSE = "nvidia.com/gpu.deploy.device-plugin"


def lay_out_driver(root):
    def path_of(soname):
        return root / "usr/lib64" / f"{soname.removesuffix('1')}{VERSION}"

    (root / "usr/lib64").mkdir(parents=True)
    path_of(COMPILER).write_bytes(shared_library(COMPILER, platform.machine(), {}))
    for soname, source in ((NVML, "stub_nvml.c"), (CUDA, "stub_cuda.c")):
        output = (f"-Wl,-soname,{soname}", "-o", str(path_of(soname)))
        run("cc", "-shared", "-fPIC", *output, str(STUBS / source), "-ldl")
    (root / "dev").mkdir()
    for name in ("nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm"):
        os.mknod(root / "dev" / name, stat.S_IFCHR, os.stat(os.devnull).st_rdev)
        (root / "dev" / name).chmod(0o666)


@pytest.fixture
def driver(cluster):
    """A driver container's own root, which is not yet mounted where the agent looks."""
    own = ROOT.with_name("container")
    run("mount", "--mkdir", "--types=tmpfs", "driver", str(own))
    try:
        lay_out_driver(own)
        yield own
    finally:
        kubectl("label", "node", cluster.node_name, f"{PAUSE}-")
        kubectl("annotate", "node", cluster.node_name, "gpulet.io/nvml-")
        run("umount", "--lazy", str(ROOT), str(own), allowed_statuses=(0, 32))


def test_a_driver_that_comes_later_is_validated_served_and_let_go(cluster, driver):
    def annotation(name):
        return cluster.node()["metadata"]["annotations"].get(f"gpulet.io/{name}")

    def shell(script):
        return release.kubectl("exec", "daemonset/gpulet", "--", "sh", "-c", script)

    with Release(simulate=None, env=[{"name": "STUB_XID", "value": "/tmp/xid"}]) as release:
        agent = release.ready_pod()
        assert not release.status()["gpus"]
        # Passthrough writes there.
        assert "sysfs /sys sysfs rw" in shell('while read m; do echo "$m"; done </proc/mounts')

        run("mount", "--mkdir", "--bind", str(driver), str(ROOT))
        cluster.wait_for_gpus(2)
        wait_until(
            "the kernel has run on each GPU",
            lambda: annotation("validated") == f"{VERSION}: passed",
            explain=release.status,
        )
        pod = cluster.run_pod(image="debian-12", gpus=2)
        assert pod.gpu_nodes() == {"nvidia0", "nvidia1"}
        assert all(text.startswith("loaded") for text in pod.load_libraries(NVML, CUDA).values())

        shell(": >/tmp/xid")
        cluster.wait_for_gpus(1)
        wait_until("the pod has an Event", lambda: "XID 79" in kubectl("describe", "pod", pod.name))

        kubectl("label", "node", cluster.node_name, f"{PAUSE}=paused-for-driver-upgrade")
        wait_until("the agent has let go", lambda: annotation("nvml") == "released")
        run("umount", str(ROOT))
        assert shell(f"echo /host{ROOT}/*") == f"/host{ROOT}/*\n"
        assert "forbidden" not in release.kubectl("logs", agent)
