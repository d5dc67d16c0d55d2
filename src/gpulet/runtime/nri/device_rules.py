"""A container's device cgroup rules, as NRI shows them."""

import re

from gpulet.runtime.nri import api_pb2 as api

CONTROL_NODE = "/dev/nvidiactl"
# These have NRI 0.10, the first to pass on a plugin's rules. Older ones drop them without a word.
FIRST_TO_APPLY_RULES = {"containerd": (2, 2)}


def applies_rules(runtime: api.ConfigureRequest) -> bool:
    first = FIRST_TO_APPLY_RULES.get(runtime.runtime_name)
    version = re.match(r"v?(\d{1,4})\.(\d{1,4})", runtime.runtime_version)
    return bool(first and version and (int(version[1]), int(version[2])) >= first)


def allows_any_device(container: api.Container) -> bool:
    return any(
        rule.allow and "w" in rule.access and not rule.HasField("major")
        for rule in container.linux.resources.devices
    )


def allowed_gpu_nodes(container: api.Container) -> frozenset[str]:
    """The paths of the GPUs that its rules let it open. Of two rules the later counts."""
    if allows_any_device(container):
        return frozenset(device.path for device in container.linux.devices)
    majors = {device.major for device in container.linux.devices if device.path == CONTROL_NODE}
    is_allowed = {
        rule.minor.value: rule.allow
        for rule in container.linux.resources.devices
        if rule.major.value in majors
    }
    return frozenset(f"/dev/nvidia{minor}" for minor in is_allowed if is_allowed[minor])
