import posixpath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulet.model.hardware import Driver, DriverFiles, Platform
from gpulet.policy.driver_mounts import plan_driver_mounts
from gpulet.sim.profile import DEFAULT_LIBRARIES

SONAMES = DEFAULT_LIBRARIES.split()
# The folders that each loader searches with no cache and no LD_LIBRARY_PATH.
LOADERS = {
    ("x86_64", "Debian"): ["/usr/lib/x86_64-linux-gnu"],
    ("x86_64", "RHEL 8"): ["/usr/lib64/tls", "/usr/lib64"],
    ("x86_64", "RHEL 10"): ["/usr/lib64/glibc-hwcaps/x86-64-v2", "/usr/lib64"],
    ("aarch64", "Debian"): ["/usr/lib/aarch64-linux-gnu"],
    ("aarch64", "RHEL 10"): ["/usr/lib64"],
}


def plan(architecture, sonames):
    files = DriverFiles({name: f"/host/{name}" for name in sonames}, {"nvidia-smi": "/host/smi"})
    return plan_driver_mounts(
        Driver(Platform.LINUX, architecture, "/", "1.0", None, files), "/state"
    )


def container_view(mounts):
    """The host file behind each path in the container."""
    edits, folder = mounts.driver, mounts.sources
    sources = {m.container_path: m.host_path.removeprefix("/state/") for m in edits.mounts}
    view = {
        path: folder.links[source] for path, source in sources.items() if source in folder.links
    }
    for path, source in sources.items():
        for alias, target in folder.aliases.items():
            if posixpath.dirname(alias) == source:
                view[f"{path}/{posixpath.basename(alias)}"] = view[target]
    return view


@pytest.mark.parametrize("loader", LOADERS)
@settings(max_examples=20)
@given(sonames=st.sets(st.sampled_from(SONAMES)))
def test_every_loader_finds_every_library(loader, sonames):
    view = container_view(plan(loader[0], sonames))
    for name in sonames:
        found = [
            view[f"{folder}/{name}"] for folder in LOADERS[loader] if f"{folder}/{name}" in view
        ]
        assert found == [f"/host/{name}"]


def test_only_what_a_compat_folder_shadows_goes_to_the_cuda_image_s_library_path():
    view = container_view(plan("x86_64", SONAMES))
    assert {posixpath.basename(path) for path in view if path.startswith("/usr/local/")} == {
        "libcuda.so.1",
        "libcudadebugger.so.1",
        "libnvidia-nvvm.so.4",
        "libnvidia-ptxjitcompiler.so.1",
    }
    assert view["/usr/lib64/libcuda.so"] == "/host/libcuda.so.1"
