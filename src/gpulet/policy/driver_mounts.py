"""Where the driver's files go in a container, so that its loader finds them with no ldconfig."""

from gpulet.model.edits import ContainerEdits, LinkFolder, Mount
from gpulet.model.hardware import Driver

RHEL_LIBRARY_DIR = "/usr/lib64"
CUDA_IMAGE_LIBRARY_DIR = "/usr/local/nvidia/lib64"

# A mount costs start time, so on x86-64 RHEL-family images get one folder of links in place of
# a second mount per library. glibc searches the first of these up to 2.36, the second from 2.33.
# Arm has no folder that every glibc searches.
RHEL_ALIAS_DIRS = {"x86_64": ("/usr/lib64/tls", "/usr/lib64/glibc-hwcaps/x86-64-v2")}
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


def plan_driver_mounts(driver: Driver, folder: str) -> tuple[ContainerEdits, LinkFolder]:
    """The edits that every GPU container gets, and what `folder` must hold for them to work.

    No mount names a driver file directly: the kubelet replays a reply for the life of a pod,
    so each source is a link in `folder` that can be repointed when the driver changes.
    """
    debian_dir = f"/usr/lib/{driver.architecture}-linux-gnu"
    alias_dirs = RHEL_ALIAS_DIRS.get(driver.architecture, ())
    files = driver.files
    sources: dict[str, str] = {}  # by path in the container
    links, generated, aliases = {}, {}, {}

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
    if aliases:
        sources |= dict.fromkeys(alias_dirs, ALIAS_FOLDER)
    if {"libnvidia-allocator.so.1", "libnvidia-egl-gbm.so.1"} <= libraries.keys():
        for directory in (debian_dir, RHEL_LIBRARY_DIR):
            sources[f"{directory}/{GBM_BACKEND}"] = "lib/libnvidia-allocator.so.1"

    programs = {f"/usr/bin/{name}": host_path for name, host_path in files.programs.items()}
    for path, host_path in (files.data | programs).items():
        links[sources.setdefault(path, f"files{path}")] = host_path
    for path, text in files.manifests.items():
        sources[path] = f"manifests{path}"
        generated[sources[path]] = text

    edits = ContainerEdits(
        nodes=driver.nodes,
        mounts=tuple(Mount(path, f"{folder}/{source}") for path, source in sorted(sources.items())),
        env={
            # Tells a leftover NVIDIA runtime to add nothing, whatever the image asks for.
            "NVIDIA_VISIBLE_DEVICES": "void",
            # Triton, hence torch.compile, would otherwise ask `ldconfig -p`.
            "TRITON_LIBCUDA_PATH": debian_dir,
        },
    )
    return edits, LinkFolder(links, generated, aliases)
