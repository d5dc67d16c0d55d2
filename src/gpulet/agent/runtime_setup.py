"""Reads the container runtime's config from the host."""

from gpulet.config.settings import Settings
from gpulet.hardware.machine import real_host
from gpulet.model.runtime import RuntimeSetup
from gpulet.system.files import read_if_present


def read_runtime(settings: Settings) -> RuntimeSetup:
    from gpulet.runtime.configs import read_runtime_setup

    host = real_host(settings)

    def read(path: str) -> str | None:
        resolved = host.resolve(path)
        return read_if_present(host.seen(resolved)) if resolved else None

    return read_runtime_setup(read, host.names_in)
