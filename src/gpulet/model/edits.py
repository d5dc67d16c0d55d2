"""What a container needs in order to use a GPU."""

from collections.abc import Collection

from gpulet.model.base import Value


class DeviceNode(Value, frozen=True):
    container_path: str
    host_path: str


class Mount(Value, frozen=True):
    container_path: str
    host_path: str
    read_only: bool = True

    @staticmethod
    def with_options(container_path: str, host_path: str, options: Collection[str]) -> "Mount":
        """A mount with `recursiveReadOnly` has the option rro, and no ro."""
        return Mount(container_path, host_path, "ro" in options or "rro" in options)

    @property
    def options(self) -> list[str]:
        return ["ro" if self.read_only else "rw", "nosuid", "nodev", "rbind", "rprivate"]


class ContainerEdits(Value, frozen=True):
    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: dict[str, str] = {}
    annotations: dict[str, str] = {}
    cdi_devices: tuple[str, ...] = ()

    def __add__(self, other: "ContainerEdits") -> "ContainerEdits":
        """Where both set a variable or annotation, `other` wins."""
        return ContainerEdits(
            self.nodes + other.nodes,
            self.mounts + other.mounts,
            self.env | other.env,
            self.annotations | other.annotations,
            self.cdi_devices + other.cdi_devices,
        )


class LinkFolder(Value, frozen=True):
    """The wanted content of the folder that mount sources live in, by relative path."""

    links: dict[str, str]
    """Links to the driver's files on the host."""
    generated: dict[str, str]
    """Text files."""
    aliases: dict[str, str]
    """Links that are only followed inside a container."""
