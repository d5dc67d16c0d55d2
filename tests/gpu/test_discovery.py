"""What the agent finds, against nvidia-smi and the driver's own folder."""

import json
import os
import sys
from pathlib import Path

from tests.gpu.harness.host import output_of
from tests.gpu.harness.nvidia_smi import MISSING
from tests.gpu.harness.report import REPORT

# These serve nvidia-settings, which no container runs.
DESKTOP_ONLY = ("libnvidia-gtk", "libnvidia-wayland-client")


def first_word(text):
    return text.split()[0]


def test_snapshot(host):
    """It comes first, so that the report has one even if the agent cannot start."""
    env = {"NVIDIA_DRIVER_ROOT": host.driver_root or "", "GPULET_SIMULATE": ""}
    command = (sys.executable, "-m", "gpulet", "snapshot", "--json")
    taken = host.run(*command, env=env, seconds=60)
    assert not taken.returncode, output_of(taken)
    REPORT["snapshot"] = snapshot = json.loads(taken.stdout)
    assert [gpu["uuid"] for gpu in snapshot["gpus"]] == [gpu.uuid for gpu in host.gpus]

    path = host.scratch / "snapshot.json"
    path.write_text(taken.stdout)
    replayed = host.run(*command, f"--simulate={path}", seconds=60)
    assert not replayed.returncode, output_of(replayed)
    # The simulator fills in what the snapshot leaves out.
    for again, first in zip(json.loads(replayed.stdout)["gpus"], snapshot["gpus"], strict=True):
        assert first.items() <= again.items()


def test_driver_version(host, agent):
    driver = agent.status().driver
    assert driver.version == host.system.read(first_word, "Driver Version", "KMD Version")
    assert driver.cuda_version == host.system.read(first_word, "CUDA Version", "CUDA UMD Version")


def test_gpus(host, agent):
    found = agent.status().gpus
    assert [gpu.uuid for gpu in found] == [gpu.uuid for gpu in host.gpus]
    for ours, theirs in zip(found, host.gpus, strict=True):
        assert ours.model == theirs.text("Product Name")
        assert ours.minor == theirs.number("Minor Number")
        domain, _, rest = theirs.text("PCI/Bus Id").lower().partition(":")
        assert ours.pci_address == f"{int(domain, 16):04x}:{rest}"
        if (mib := theirs.number("FB Memory Usage/Total")) not in (None, MISSING):
            assert abs(ours.memory_bytes / 2**20 - mib) <= 1


def test_kubelet_is_sent_each_gpu_and_mig_device(host, agent):
    listing = host.nvidia_smi("-L").splitlines()
    mig_devices = [line.rpartition("UUID: ")[2].rstrip(")") for line in listing if "MIG-" in line]
    expected = {*(gpu.uuid for gpu in host.gpus if not gpu.is_mig), *mig_devices}

    def listed():
        return {device.ID for each in list(agent.kubelet.devices.values()) for device in each}

    agent.wait_until(f"the kubelet has {expected}", lambda: listed() == expected, 10)


def test_response_has_the_nodes_of_one_gpu(host, target, response):
    paths = {node.container_path for node in response.devices}
    minors = {int(gpu.number("Minor Number")) for gpu in host.gpus}
    own = int(host.gpus[target.index].number("Minor Number"))
    assert {"/dev/nvidiactl", "/dev/nvidia-uvm"} <= paths
    assert {minor for minor in minors if f"/dev/nvidia{minor}" in paths} == {own}
    assert all(Path(node.host_path).is_char_device() for node in response.devices)


def test_response_has_each_library_of_the_driver(host, agent, response):
    folder = Path(host.driver.files.libraries["libnvidia-ml.so.1"]).parent
    files = folder.glob(f"lib*.so.{agent.status().driver.version}")
    expected = {os.path.realpath(each) for each in files if not each.name.startswith(DESKTOP_ONLY)}
    mounted = {os.path.realpath(mount.host_path) for mount in response.mounts}
    assert expected and not expected - mounted
    assert all(map(os.path.exists, mounted))
