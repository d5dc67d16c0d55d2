"""The config.toml of NVIDIA's container toolkit."""

import posixpath
from collections.abc import Iterable

from gpulet.model.runtime import Engine, Toolkit, is_nvidia_program
from gpulet.runtime.configs.files import HostFiles, Section

PACKAGE_CONFIG = "/etc/nvidia-container-runtime/config.toml"
# The GPU Operator installs wrappers that read a config beside them.
BESIDE_WRAPPERS = ".config/nvidia-container-runtime/config.toml"
OPERATOR_CONFIG = f"/usr/local/nvidia/toolkit/{BESIDE_WRAPPERS}"


class Runtime(Section, frozen=True):
    mode: str = "auto"


class Config(Section, frozen=True, rename="kebab"):
    accept_nvidia_visible_devices_envvar_when_unprivileged: bool = True
    accept_nvidia_visible_devices_as_volume_mounts: bool = False
    nvidia_container_runtime: Runtime = Runtime()


def read_toolkit(host: HostFiles, engines: Iterable[Engine]) -> Toolkit | None:
    """The config that the kubelet's runtime reads; with no such runtime, any that is there."""
    programs = (program for e in engines if e.serves_kubelet for program in e.programs)
    paths = [PACKAGE_CONFIG, OPERATOR_CONFIG]
    if program := next(filter(is_nvidia_program, programs), None):
        paths = [posixpath.join("/", posixpath.dirname(program), BESIDE_WRAPPERS), PACKAGE_CONFIG]
    for path in paths:
        if config := host.load(path, Config):
            if path in host.unreadable:
                return None  # The defaults would be a guess.
            return Toolkit(
                path,
                config.accept_nvidia_visible_devices_envvar_when_unprivileged,
                config.accept_nvidia_visible_devices_as_volume_mounts,
                config.nvidia_container_runtime.mode,
            )
    return None
