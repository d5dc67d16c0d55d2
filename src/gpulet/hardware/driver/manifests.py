"""The small files through which OpenCL, EGL and Vulkan loaders find the driver."""

import json
import re
from collections.abc import Collection

from gpulet.hardware.driver.installation import first_file
from gpulet.hardware.machine import Root
from gpulet.system.files import read_if_present

OPENCL_LIBRARY = "libnvidia-opencl.so.1"
EGL_PLATFORMS = (
    "09_nvidia_wayland2",
    "10_nvidia_wayland",
    "15_nvidia_gbm",
    "20_nvidia_xcb",
    "20_nvidia_xlib",
)
# Each manifest's path under a data folder, and the data folder that it goes to in a container.
MANIFESTS = {
    "glvnd/egl_vendor.d/10_nvidia.json": "/usr/share",
    **{f"egl/egl_external_platform.d/{name}.json": "/usr/share" for name in EGL_PLATFORMS},
    "vulkan/icd.d/nvidia_icd.json": "/etc",
    "vulkan/implicit_layer.d/nvidia_layers.json": "/etc",
}
# Some platforms ship the library without its manifest.
DEFAULT_DRIVERS = {
    "glvnd/egl_vendor.d/10_nvidia.json": {"library_path": "libEGL_nvidia.so.0"},
    "vulkan/icd.d/nvidia_icd.json": {"library_path": "libGLX_nvidia.so.0", "api_version": "1.3.0"},
}
LIBRARY_FOLDER = re.compile(r'("library_path"\s*:\s*")[^"]*/')


def loader_manifests(
    root: Root, data_dirs: list[str], libraries: Collection[str], architecture: str
) -> dict[str, str]:
    """Their text by path in a container, naming libraries without the host's folders."""
    manifests = {}
    if OPENCL_LIBRARY in libraries:
        manifests["/etc/OpenCL/vendors/nvidia.icd"] = f"{OPENCL_LIBRARY}\n"
    for name, destination in MANIFESTS.items():
        path = first_file(root, data_dirs, name, name.replace(".json", f".{architecture}.json"))
        default = DEFAULT_DRIVERS.get(name)
        if path and (text := read_if_present(root.seen(path))):
            manifests[f"{destination}/{name}"] = LIBRARY_FOLDER.sub(r"\1", text)
        elif default and default["library_path"] in libraries:
            document = {"file_format_version": "1.0.0", "ICD": default}
            manifests[f"{destination}/{name}"] = json.dumps(document, indent=4) + "\n"
    return manifests
