"""Hook-free CDI specs."""

import json
from collections.abc import Mapping
from typing import Any

from gpulet.model.edits import ContainerEdits

# The oldest version that has `hostPath` for nodes and names that start with a digit.
CDI_VERSION = "0.5.0"


def render_spec(kind: str, devices: Mapping[str, ContainerEdits], common: ContainerEdits) -> bytes:
    """A runtime refuses a device with no edits, so one that has none takes the common ones."""
    if not all(map(_render, devices.values())):
        devices, common = {name: common + own for name, own in devices.items()}, ContainerEdits()
    spec = {
        "cdiVersion": CDI_VERSION,
        "kind": kind,
        "devices": [
            {"name": name, "containerEdits": _render(own)} for name, own in devices.items()
        ],
        "containerEdits": _render(common),
    }
    return json.dumps(spec, indent=2).encode() + b"\n"


def _render(edits: ContainerEdits) -> dict[str, Any]:
    rendered = {
        "env": [f"{name}={value}" for name, value in edits.env.items()],
        "deviceNodes": [
            {"path": node.container_path, "hostPath": node.host_path} for node in edits.nodes
        ],
        "mounts": [
            {
                "hostPath": mount.host_path,
                "containerPath": mount.container_path,
                "options": mount.options,
            }
            for mount in edits.mounts
        ],
    }
    return {key: value for key, value in rendered.items() if value}
