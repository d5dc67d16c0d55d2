"""The agent moves a card to the kernel's real vfio-pci and back, with nothing simulated.

QEMU has no NVIDIA card, so files mounted over sysfs give its `edu` device a T4's identity.
"""

import pytest

from tests.cluster.harness import kubectl

from .machine import NODE, create_python_pod, on_vm, wait_for_gpus, wait_until
from .units import running_units

LABEL, T4 = "nvidia.com/gpu.workload.config", "nvidia.com/TU104GL_TESLA_T4"
IDENTITY = {"vendor": "0x10de", "device": "0x1eb8", "class": "0x030200"}

# What QEMU does to take a device, with the numbers of linux/vfio.h. It prints the vendor ID from
# the device's own config space.
TAKE_DEVICE = """
import fcntl, glob, os, struct
SET_IOMMU, SET_CONTAINER, GET_DEVICE_FD, TYPE1V2, CONFIG_REGION = 0x3B66, 0x3B68, 0x3B6A, 3, 7
container = os.open("/dev/vfio/vfio", os.O_RDWR)
group = os.open(*glob.glob("/dev/vfio/[0-9]*"), os.O_RDWR)
fcntl.ioctl(group, SET_CONTAINER, struct.pack("i", container))
fcntl.ioctl(container, SET_IOMMU, TYPE1V2)
address = os.environb[b"PCI_RESOURCE_NVIDIA_COM_TU104GL_TESLA_T4"]
device = fcntl.ioctl(group, GET_DEVICE_FD, bytearray(address + b"\\0"))
print(hex(*struct.unpack("<H", os.pread(device, 2, CONFIG_REGION << 40))))
"""
EDU_VENDOR = "0x1234"


@pytest.fixture
def card():
    """Its folder in sysfs."""
    folder = on_vm("dirname $(grep -l 0x11e8 /sys/bus/pci/devices/*/device)").strip()
    on_vm("modprobe vfio-pci")
    for name, value in IDENTITY.items():
        on_vm(f"echo {value} >/run/card-{name}; mount --bind /run/card-{name} {folder}/{name}")
    yield folder
    kubectl("label", "node", NODE, f"{LABEL}-")
    on_vm(f"cd {folder}; umount {' '.join(IDENTITY)}")


def driver_of(card):
    return on_vm(f"readlink {card}/driver || true").strip().rpartition("/")[2]


def test_a_pod_takes_the_card_through_vfio_and_the_card_is_given_back(card):
    assert driver_of(card) == ""
    with running_units("gpulet", {"version": "v1", "workloads": {"enabled": True}}):
        kubectl("label", "node", NODE, f"{LABEL}=vm-passthrough")
        wait_for_gpus(1, T4)
        assert driver_of(card) == "vfio-pci"
        launcher = create_python_pod(limits={T4: 1})
        launcher.wait_until_running()
        assert launcher.exec("python3", "-c", TAKE_DEVICE).strip() == EDU_VENDOR

        kubectl("label", "node", NODE, f"{LABEL}=container", "--overwrite")
        wait_for_gpus(0, T4)
        assert driver_of(card) == "vfio-pci"
        kubectl("delete", "pod", launcher.name, "--wait=false")
        wait_until("the card is given back", lambda: driver_of(card) == "")
        assert on_vm(f"cat {card}/driver_override") == "(null)\n"
