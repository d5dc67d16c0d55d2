"""A container image made offline: this machine's own files, less NVIDIA's driver.

It is made of overlays, so nothing is copied, and nothing on the machine is changed.
"""

import contextlib
import fnmatch
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from tests.gpu.harness.host import output_of, run

TOP = Path(__file__).parents[3]
SOFTWARE = ("/bin", "/lib", "/lib64", "/nix", "/opt", "/sbin", "/usr")
# The driver is told by its names, not by gpulet's discovery, so a file that discovery misses is
# missed in the container too.
DRIVER_NAMES = (
    *("libcuda.so*", "libcudadebugger.so*", "libnvidia-*", "lib*_nvidia.so*", "libnvcuvid.so*"),
    *("libnvoptix.so*", "nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-*"),
    *("nvidia*.icd", "*nvidia*.json"),
)
MANIFEST_FOLDERS = [
    f"{prefix}/{folder}"
    for prefix in ("/etc", "/usr/share", "/usr/local/share")
    for folder in (
        *("OpenCL/vendors", "glvnd/egl_vendor.d", "egl/egl_external_platform.d"),
        *("vulkan/icd.d", "vulkan/implicit_layer.d"),
    )
]
# ldconfig is in sbin, which not every root shell has on its PATH.
PATH = f"{os.environ['PATH']}:/usr/sbin:/usr/bin:/sbin:/bin"


class MountError(Exception):
    pass


def mount(*arguments):
    if (result := run(["mount", *arguments], 30)).returncode:
        raise MountError(f"cannot mount {arguments[-1]}: {output_of(result)}")


def unmount(path):
    run(["umount", "--lazy", path], 30)


class Image:
    def __init__(self, host):
        self._folder = host.scratch / "image"
        self._folder.mkdir()
        mount("-t", "tmpfs", "-o", "mode=755", "image", self._folder)
        needed = [*host.python_folders, sys.prefix, sys.base_prefix, TOP]
        self._mount_points = _mount_points([Path(each).resolve() for each in needed])
        self._removals = None
        library_path = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        driver_files = _driver_files(host, library_path)
        # The CUDA toolkit's folders stay on the path, and the driver's do not.
        others = [f for f in library_path if f and not Path(f, "libcuda.so.1").exists()]
        self.environment = {
            "PATH": PATH,
            **({"LD_LIBRARY_PATH": ":".join(others)} if others else {}),
            **{n: os.environ[n] for n in ("HOME", "CUDA_HOME", "CUDA_PATH") if n in os.environ},
        }
        with self.root() as root:
            for path in driver_files:
                inside = root / path.relative_to("/")
                # Not through a link, which could lead out of the overlay.
                if inside.parent.resolve() == inside.parent:
                    inside.unlink(missing_ok=True)
            result = run([shutil.which("ldconfig", path=PATH), "-X", "-r", root], 60)
            assert not result.returncode, f"ldconfig failed: {output_of(result)}"
        self._removals = root.parent

    @contextlib.contextmanager
    def root(self):
        """A fresh writable root, as a runtime makes for each container."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        root = folder / "root"
        root.mkdir()
        try:
            for number, point in enumerate(self._mount_points):
                upper, work = folder / f"upper-{number}", folder / f"work-{number}"
                upper.mkdir()
                work.mkdir()
                lower = [self._removals / upper.name, point] if self._removals else [point]
                layers = f"lowerdir={':'.join(map(str, lower))},upperdir={upper},workdir={work}"
                target = root / point.relative_to("/")
                if point.is_dir():
                    mount("-t", "overlay", "-o", layers, "image", target)
                else:
                    mount("--bind", "-o", "ro", point, target)
            yield root
        finally:
            unmount(root)


def _is_of_driver(name):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in DRIVER_NAMES)


def _mount_points(needed):
    """An overlay stops at a mount point, so each one with software in it gets its own."""
    fields = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
    points = {Path(re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), each)) for each in fields}
    wanted = [*map(Path, SOFTWARE), *needed]
    return sorted(
        point
        for point in points | {Path("/")}
        if any(point.is_relative_to(each) or each.is_relative_to(point) for each in wanted)
        and point.exists()
        and not _is_of_driver(point.name)
    )


def _driver_files(host, library_path):
    """Those in any folder where a loader, a shell or a graphics library would look."""
    cache = run([shutil.which("ldconfig", path=PATH), "-p"], 30).stdout
    known = [*re.findall(r"=> (/\S+)", cache), *host.driver.files.libraries.values()]
    folders = {*map(os.path.dirname, known), *library_path, *PATH.split(":"), *MANIFEST_FOLDERS}
    folders = {Path(each).resolve() for each in folders if os.path.isdir(each)}
    return [
        path
        for folder in folders
        for path in folder.iterdir()
        if _is_of_driver(path.name) and not path.is_dir()
    ]
