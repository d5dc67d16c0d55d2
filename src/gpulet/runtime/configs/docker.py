"""Docker's daemon.json."""

from gpulet.model.runtime import Engine, EngineKind
from gpulet.runtime.configs.files import HostFiles, Section

CONFIG = "/etc/docker/daemon.json"


class Handler(Section, frozen=True):
    path: str | None = None


class Config(Section, frozen=True, rename="kebab"):
    default_runtime: str | None = None
    runtimes: dict[str, Handler] = {}
    features: dict[str, bool] = {}


def read_docker(host: HostFiles) -> Engine | None:
    config = host.load(CONFIG, Config, "JSON")
    if config is None:
        return None
    return Engine(
        EngineKind.DOCKER,
        (CONFIG,),
        default_handler=config.default_runtime or None,
        handlers={name: handler.path or None for name, handler in config.runtimes.items()},
        cdi=config.features.get("cdi"),
    )
