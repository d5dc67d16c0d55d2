"""Translates between NRI's messages and gpulet's values."""

import os
from collections.abc import Callable

from gpulet.model.container import Adjustment, Container
from gpulet.model.edits import Mount
from gpulet.runtime.nri import api_pb2 as api

REMOVE = "-"
# What starts a further entry in a variable's list, such that the entry "=" or "/=" does no harm.
NEXT_ENTRY = {"LD_LIBRARY_PATH": ":/", "NVIDIA_VISIBLE_DEVICES": ","}

DeviceNumber = Callable[[str], int | None]
"""That of the character device at a path on the host."""


def read_container(container: api.Container) -> Container:
    """Of two variables with one name the later counts, as it does for the runtime."""
    return Container(
        env={name: value for name, _, value in (each.partition("=") for each in container.env)},
        mounts=tuple(Mount(m.destination, m.source, "ro" in m.options) for m in container.mounts),
        nodes={
            node.path: node.file_mode.value if node.HasField("file_mode") else None
            for node in container.linux.devices
        },
        annotations=dict(container.annotations),
    )


def render(
    adjustment: Adjustment, container: api.Container, device_number: DeviceNumber
) -> api.CreateContainerResponse:
    """Each thing is removed before it is set: if an earlier plugin has set it too, the runtime
    would otherwise see a conflict and fail the container."""
    response, edits = api.CreateContainerResponse(), adjustment.edits
    adjust = response.adjust
    for path in (*adjustment.unmount, *(mount.container_path for mount in edits.mounts)):
        adjust.mounts.add(destination=REMOVE + path)
    for mount in edits.mounts:
        adjust.mounts.add(
            destination=mount.container_path,
            type="bind",
            source=mount.host_path,
            options=mount.options,
        )
    for name, value in _to_set(edits.env, container).items():
        adjust.env.add(key=REMOVE + name)
        adjust.env.add(key=name, value=value)
    for key, value in edits.annotations.items():
        adjust.annotations[key if value else REMOVE + key] = value
    for node in edits.nodes:
        if (number := device_number(node.host_path)) is not None:
            adjust.linux.devices.add(path=REMOVE + node.container_path)
            device = adjust.linux.devices.add(
                path=node.container_path, type="c", major=os.major(number), minor=os.minor(number)
            )
            device.file_mode.value = 0o666
    return response


def _to_set(env: dict[str, str], container: api.Container) -> dict[str, str]:
    """Makes a value stick where the image and the pod both set the variable.

    containerd then lists the name twice. NRI changes only the first, and the last one counts.
    But it appends a name that is new to it, and `NAME=value,` is one: `NAME=value,=` comes last.
    """
    repeated = (
        name
        for name in env
        if name in NEXT_ENTRY and sum(each.startswith(f"{name}=") for each in container.env) > 1
    )
    return env | {f"{name}={env[name]}{NEXT_ENTRY[name]}": "" for name in repeated}
