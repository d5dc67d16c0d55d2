"""WSL2, where Windows owns the GPUs and lends Linux its libraries and one device node."""

from gpulet.hardware.driver.installation import (
    CUDA,
    NVML,
    Installation,
    bare_names,
    first_file,
    libraries_among,
    on_host,
)
from gpulet.hardware.machine import DriverUnavailable, Root
from gpulet.model.hardware import DriverFiles, Platform

LIBRARY_DIR = "/usr/lib/wsl/lib"
DRIVER_STORE = "/usr/lib/wsl/drivers"
DXCORE = "libdxcore.so"
DEVICE = "/dev/dxg"


def find_wsl_driver(root: Root, architecture: str) -> Installation | None:
    if not root.resolve(f"{LIBRARY_DIR}/{DXCORE}"):
        return None
    stores = [f"{DRIVER_STORE}/{name}" for name in root.names_in(DRIVER_STORE)]
    folders = [LIBRARY_DIR, *(path for path in stores if root.resolve(f"{path}/libcuda.so.1.1"))]
    paths = (f"{path}/{name}" for path in folders for name in root.names_in(path) if ".so" in name)
    libraries = libraries_among(root, paths, architecture)
    if not {DXCORE, NVML, CUDA} <= libraries.keys():
        if libraries.keys().isdisjoint({NVML, CUDA}):
            return None
        raise DriverUnavailable(
            f"{LIBRARY_DIR} lacks one of {DXCORE}, {NVML} and {CUDA}; "
            "install NVIDIA's driver in Windows, then run `wsl --shutdown`"
        )
    files = DriverFiles(
        libraries=on_host(root, libraries),
        programs=on_host(root, {"nvidia-smi": first_file(root, folders, "nvidia-smi")}),
        # The libraries load the rest from a folder in the store that each Windows update renames.
        data=on_host(root, {DRIVER_STORE: root.resolve(DRIVER_STORE)}),
        bare_names=bare_names(root, libraries),
    )
    nvml = (root.seen(libraries[DXCORE]), root.seen(libraries[NVML]))
    return Installation(Platform.WSL2, root, files, nvml, device_paths=(DEVICE,))
