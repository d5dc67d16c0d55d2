"""Gives this process's pod a CPU weight that busy pods cannot starve, without reserving any CPU.

The kubelet turns a pod's CPU request into its weight. A request that is large enough would be
taken from every node, and a weight alone only decides who runs first while all CPUs are busy.
"""

import re
from pathlib import Path

from gpulet.system.files import read_if_present
from gpulet.system.logs import warn_once

# As much as four CPUs' request gives, so four times a busy pod's weight on any one CPU.
V1_SHARES, V2_WEIGHT = 4096, 400
CONTAINER_CGROUP = re.compile(r".*[0-9a-f]{64}[^/]*")


def raise_cpu_weight(pod_uid: str, host_root: str) -> None:
    """Safe to repeat, which is needed since systemd resets the weight when it reloads."""
    found = weight_file(read_if_present("/proc/self/cgroup") or "", pod_uid)
    if found is None:
        return warn_once("cannot find this pod's cgroup, so raise the pod's CPU request instead")
    path, weight = Path(host_root, "sys/fs/cgroup", found[0]), found[1]
    try:
        if int(path.read_text()) < weight:
            path.write_text(str(weight))
    except OSError as error:
        warn_once(f"cannot write {path}: {error.strerror}; raise the pod's CPU request instead")
    return None


def weight_file(cgroups: str, pod_uid: str) -> tuple[str, int] | None:
    """The file under /sys/fs/cgroup and the value for it, given the text of /proc/self/cgroup."""
    paths = dict(line.split(":", 2)[1:] for line in cgroups.splitlines())
    v1 = next((name for name in paths if "cpu" in name.split(",")), "")
    path = paths.get(v1, "")
    # systemd's driver writes a UID with underscores. Without cgroupsPerQOS, pods have no cgroups.
    uid = "[-_]".join(map(re.escape, pod_uid.split("-")))
    own = re.match(rf".*?pod{uid}[^/]*", path) or CONTAINER_CGROUP.match(path)
    if own is None or ".." in path.split("/"):
        return None
    if v1:
        return f"{v1}{own[0]}/cpu.shares", V1_SHARES
    return f"{own[0].lstrip('/')}/cpu.weight", V2_WEIGHT
