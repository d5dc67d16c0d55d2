"""The files of a simulated node: its driver, procfs and sysfs."""

import json
import shlex
from dataclasses import dataclass

from gpulet.hardware.driver import tegra, wsl
from gpulet.hardware.kernel import NVIDIA_VENDOR
from gpulet.model.hardware import Platform
from gpulet.sim.elf import Function, shared_library
from gpulet.sim.profile import DriverProfile, Profile
from gpulet.sim.state import NodeState

# Linux reserves these for local use, so a simulated node never opens a real GPU.
MAJORS = {"nvidia": 120, "nvidia-uvm": 121}
CUDA_ERROR_NO_DEVICE = 100
TEGRA_LIBRARY_DIR = "/usr/lib/aarch64-linux-gnu/nvidia"
TEGRA_DEVICES = ("/dev/nvmap", "/dev/nvgpu/igpu0/ctrl", "/dev/nvhost-gpu", "/dev/nvhost-ctrl-gpu")


@dataclass(frozen=True)
class Symlink:
    target: str


@dataclass(frozen=True)
class Node:
    major: int
    minor: int


Tree = dict[str, str | bytes | Symlink | Node]


def node_tree(state: NodeState, architecture: str) -> Tree:
    """By absolute path, in an order that is safe to write while an agent watches."""
    tree = _hardware(state.profile)
    if state.driver:
        tree |= DRIVER_LAYOUTS[state.profile.platform](state.profile, state.driver, architecture)
    if state.module_version:
        tree |= _kernel_module(state.profile, state.module_version)
    return tree


def _hardware(profile: Profile) -> Tree:
    if profile.platform is Platform.TEGRA:
        return {
            "/sys/devices/soc0/family": "Tegra\n",
            "/sys/firmware/devicetree/base/model": f"{profile.gpus[0].model or ''}\0",
            "/etc/nv_tegra_release": "# simulated\n",
        }
    tree: Tree = {}
    for gpu in profile.gpus:
        if gpu.pci_address and profile.platform is Platform.LINUX:
            folder = f"/sys/bus/pci/devices/{gpu.pci_address}"
            tree[f"{folder}/vendor"] = f"{NVIDIA_VENDOR}\n"
            tree[f"{folder}/class"] = "0x030200\n"
            tree[f"{folder}/numa_node"] = f"{-1 if gpu.numa_node is None else gpu.numa_node}\n"
    return tree


def _kernel_module(profile: Profile, version: str) -> Tree:
    major = MAJORS["nvidia"]
    if profile.platform is not Platform.LINUX:
        paths = TEGRA_DEVICES if profile.platform is Platform.TEGRA else (wsl.DEVICE,)
        return {path: Node(major, minor) for minor, path in enumerate(paths)}
    majors = "".join(f"{number} {name}\n" for name, number in MAJORS.items())
    return {
        **{
            f"/dev/nvidia{g.minor}": Node(major, g.minor)
            for g in profile.gpus
            if g.minor is not None
        },
        "/dev/nvidiactl": Node(major, 255),
        "/dev/nvidia-modeset": Node(major, 254),
        "/dev/nvidia-uvm": Node(MAJORS["nvidia-uvm"], 0),
        "/dev/nvidia-uvm-tools": Node(MAJORS["nvidia-uvm"], 1),
        "/proc/devices": f"Character devices:\n{majors}\nBlock devices:\n",
        "/proc/driver/nvidia/version": f"NVRM version: NVIDIA UNIX Kernel Module  {version}\n",
    }


def _library(soname: str, driver: DriverProfile, architecture: str) -> bytes:
    cuda = {
        "cuDriverGetVersion": Function(stores=driver.cuda_number & 0xFFFF),
        "cuInit": Function(returns=CUDA_ERROR_NO_DEVICE),
    }
    return shared_library(soname, architecture, cuda if soname == "libcuda.so.1" else {})


def _sonames(driver: DriverProfile) -> list[str]:
    return [name.replace(".so.V", f".so.{driver.version}") for name in driver.libraries]


def _nvidia_smi(profile: Profile, driver: DriverProfile) -> str:
    """Lists the GPUs whose nodes the caller can see."""
    lines = [
        "#!/bin/sh",
        f"echo 'NVIDIA-SMI {driver.version} (simulated)  Driver Version: {driver.version}  "
        f"CUDA Version: {driver.cuda}'",
        "n=0",
        'show() { if [ -e "$1" ]; then printf "GPU %s: %s\\n" $n "$2"; n=$((n + 1)); fi; }',
    ]
    for gpu in profile.gpus:
        node = wsl.DEVICE if gpu.minor is None else f"/dev/nvidia{gpu.minor}"
        lines.append(f"show {node} {shlex.quote(f'{gpu.model} (UUID: {gpu.uuid})')}")
    return "\n".join(lines) + "\n"


def _linux_driver(profile: Profile, driver: DriverProfile, architecture: str) -> Tree:
    folder = f"/usr/lib/{architecture}-linux-gnu"
    tree: Tree = {"/usr/bin/nvidia-smi": _nvidia_smi(profile, driver)}
    # NVML is how a driver is found, so it comes last.
    for soname in sorted(_sonames(driver), key=lambda name: name.startswith("libnvidia-ml.")):
        name = f"{soname.partition('.so')[0]}.so.{driver.version}"
        tree[f"{folder}/{name}"] = _library(soname, driver, architecture)
        tree.setdefault(f"{folder}/{soname}", Symlink(name))
    if "libGLX_nvidia.so.0" in driver.libraries:
        icd = {"library_path": f"{folder}/libGLX_nvidia.so.0", "api_version": "1.4.312"}
        manifest = json.dumps({"file_format_version": "1.0.1", "ICD": icd})
        tree = {"/usr/share/vulkan/icd.d/nvidia_icd.json": manifest, **tree}
    return tree


def _wsl_driver(profile: Profile, driver: DriverProfile, architecture: str) -> Tree:
    store = f"{wsl.DRIVER_STORE}/nv_dispi.inf_amd64_{driver.version.replace('.', '')}"
    return {
        f"{store}/libcuda.so.1.1": _library("libcuda.so.1", driver, architecture),
        f"{wsl.LIBRARY_DIR}/nvidia-smi": _nvidia_smi(profile, driver),
        **{f"{wsl.LIBRARY_DIR}/{n}": _library(n, driver, architecture) for n in _sonames(driver)},
    }


def _tegra_driver(_: Profile, driver: DriverProfile, architecture: str) -> Tree:
    libraries = {
        f"{TEGRA_LIBRARY_DIR}/{n}": _library(n, driver, architecture) for n in _sonames(driver)
    }
    link = f"{TEGRA_LIBRARY_DIR}/libcuda.so"
    listing = "".join(f"lib, {path}\n" for path in libraries) + f"sym, {link}\n"
    return {
        link: Symlink("libcuda.so.1"),
        **libraries,
        f"{tegra.CSV_DIR}/devices.csv": "".join(f"dev, {path}\n" for path in TEGRA_DEVICES),
        f"{tegra.CSV_DIR}/drivers.csv": listing,
    }


DRIVER_LAYOUTS = {
    Platform.LINUX: _linux_driver,
    Platform.WSL2: _wsl_driver,
    Platform.TEGRA: _tegra_driver,
}
