"""The real host, as the agent sees it."""

import os

from gpulet.config.settings import Settings
from gpulet.hardware.machine import Root
from gpulet.model.runtime import RuntimeSetup
from gpulet.system.files import read_if_present


def real_host(settings: Settings) -> Root:
    """The container runtime and its files are real even where the GPUs are simulated."""
    return Root("/", os.path.abspath(settings.host_root))


def read_runtime(settings: Settings) -> RuntimeSetup:
    from gpulet.runtime.configs import read_runtime_setup

    host = real_host(settings)

    def read(path: str) -> str | None:
        resolved = host.resolve(path)
        return read_if_present(host.seen(resolved)) if resolved else None

    return read_runtime_setup(read, host.names_in)
