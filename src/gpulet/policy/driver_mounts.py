"""Where the driver's files go in a container, so that its loader finds them with no ldconfig."""

from collections.abc import Mapping
from types import MappingProxyType
from urllib.parse import quote

from gpulet.model.base import Value
from gpulet.model.edits import ContainerEdits, LinkFolder, Mount
from gpulet.model.hardware import Driver

RHEL_LIBRARY_DIR = "/usr/lib64"
CUDA_IMAGE_LIBRARY_DIR = "/usr/local/nvidia/lib64"

# A folder of links is mounted in these subfolders of each library folder. glibc searches the first
# up to 2.36 and the second from 2.33; Arm has none that every glibc searches. A mount costs start
# time, and this one spares RHEL-family images a second mount for each library.
ALIAS_SUBFOLDERS = {"x86_64": ("tls", "glibc-hwcaps/x86-64-v2")}
# It also lets a stored reply learn new names. libcuda loads these by a name with the driver's
# version in it, so they are mounted once more, under one that an upgrade does not change.
LOADED_BY_CUDA = {
    "libnvidia-compiler",
    "libnvidia-fatbinaryloader",
    "libnvidia-gpucomp",
    "libnvidia-ptxjitcompiler",
    "libnvidia-tileiras",
}
VERSION_FREE_DIR = "/usr/lib/gpulet"
# Linkers and scripts look for these by path, so they are in /usr/lib64 itself regardless.
OPENED_BY_PATH = {"libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"}

# A CUDA image's compat folder has its own copies of these. Most such images put
# CUDA_IMAGE_LIBRARY_DIR on LD_LIBRARY_PATH, which beats their loader cache.
SHADOWED_BY_COMPAT = {"libcuda", "libcudadebugger", "libnvidia-nvvm", "libnvidia-ptxjitcompiler"}

# Names besides their SONAME that programs ask for libraries by.
OTHER_NAMES = {
    "libcuda.so.1": "libcuda.so",
    "libnvidia-opticalflow.so.1": "libnvidia-opticalflow.so",
}
GBM_BACKEND = "gbm/nvidia-drm_gbm.so"

ALIAS_FOLDER = "aliases"


class DriverMounts(Value, frozen=True):
    driver: ContainerEdits
    """What every GPU container gets."""
    extras: dict[str, ContainerEdits]
    sources: LinkFolder
    """What the folder of mount sources must hold for those to work."""


def plan_driver_mounts(
    driver: Driver, folder: str, whole_folders: Mapping[str, str] = MappingProxyType({})
) -> DriverMounts:
    """`whole_folders` are further folders of the host, by their path in a container.

    No mount names a driver file directly: the kubelet replays a reply for the life of a pod,
    so each source is a link in `folder` that can be repointed when the driver changes.
    """
    debian_dir = f"/usr/lib/{driver.architecture}-linux-gnu"
    subfolders = ALIAS_SUBFOLDERS.get(driver.architecture, ())
    alias_dirs = [f"{top}/{name}" for top in (debian_dir, RHEL_LIBRARY_DIR) for name in subfolders]
    files = driver.files
    sources: dict[str, str] = {}  # by path in the container
    links, generated, aliases = {}, {}, {}

    def linked(host_paths: Mapping[str, str]) -> dict[str, str]:
        names = {path: f"files/{_flat(path)}" for path in host_paths}
        links.update({names[path]: host_path for path, host_path in host_paths.items()})
        return names

    libraries = files.libraries | {
        other: files.libraries[soname]
        for soname, other in OTHER_NAMES.items()
        if soname in files.libraries
    }
    for name, host_path in libraries.items():
        links[f"lib/{name}"] = host_path
        directories = [debian_dir]
        if alias_dirs and name not in OPENED_BY_PATH:
            aliases[f"{ALIAS_FOLDER}/{name}"] = f"{debian_dir}/{name}"
        else:
            directories.append(RHEL_LIBRARY_DIR)
        if name in files.libraries and name.partition(".so")[0] in SHADOWED_BY_COMPAT:
            directories.append(CUDA_IMAGE_LIBRARY_DIR)
        sources |= {f"{directory}/{name}": f"lib/{name}" for directory in directories}
        stem = name.partition(".so")[0]
        if alias_dirs and stem in LOADED_BY_CUDA and name == f"{stem}.so.{driver.version}":
            links[f"lib/{stem}.so"] = host_path
            sources[f"{VERSION_FREE_DIR}/{stem}.so"] = f"lib/{stem}.so"
            aliases[f"{ALIAS_FOLDER}/{name}"] = f"{VERSION_FREE_DIR}/{stem}.so"
    if aliases:
        sources |= dict.fromkeys(alias_dirs, ALIAS_FOLDER)
    if {"libnvidia-allocator.so.1", "libnvidia-egl-gbm.so.1"} <= libraries.keys():
        for directory in (debian_dir, RHEL_LIBRARY_DIR):
            sources[f"{directory}/{GBM_BACKEND}"] = "lib/libnvidia-allocator.so.1"

    programs = {f"/usr/bin/{name}": host_path for name, host_path in files.programs.items()}
    sources |= linked(files.data | programs)
    for path, text in files.manifests.items():
        sources[path] = f"manifests/{_flat(path)}"
        generated[sources[path]] = text

    # Nothing can be mounted inside a read-only folder.
    covered = tuple(f"{path}/" for path in whole_folders)
    sources = {path: source for path, source in sources.items() if not path.startswith(covered)}
    sources |= linked(whole_folders)

    def mounts(sources: dict[str, str]) -> tuple[Mount, ...]:
        return tuple(Mount(path, f"{folder}/{source}") for path, source in sorted(sources.items()))

    env = {
        # Tells a leftover NVIDIA runtime to add nothing, whatever the image asks for.
        "NVIDIA_VISIBLE_DEVICES": "void",
        # Triton, hence torch.compile, would otherwise ask `ldconfig -p`.
        "TRITON_LIBCUDA_PATH": debian_dir,
    }
    extras = {
        name: ContainerEdits(extra.nodes, mounts(linked(extra.data)))
        for name, extra in driver.extras.items()
    }
    edits = ContainerEdits(driver.nodes, mounts(sources), env)
    return DriverMounts(edits, extras, LinkFolder(links, generated, aliases))


def _flat(path: str) -> str:
    """One file name, so that no source ever comes to lie beneath a link."""
    return quote(path.lstrip("/"), safe="")
