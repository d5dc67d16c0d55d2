"""What a container needs in order to use a GPU."""

from gpulet.model.base import Value


class DeviceNode(Value, frozen=True):
    container_path: str
    host_path: str


class Mount(Value, frozen=True):
    container_path: str
    host_path: str
    read_only: bool = True


class ContainerEdits(Value, frozen=True):
    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: dict[str, str] = {}


class LinkFolder(Value, frozen=True):
    """The wanted content of the folder that mount sources live in, by relative path."""

    links: dict[str, str]
    """Links to the driver's files on the host."""
    generated: dict[str, str]
    """Text files."""
    aliases: dict[str, str]
    """Links that are only followed inside a container."""
