"""Finds a moment at which a node is starting no container.

If the kubelet or containerd ends between CreateContainer and the end of StartContainer, that
container fails or is made again, in any pod and on any cluster. That would tell nothing of gpulet.
"""

import os
import re
from contextlib import contextmanager

from ..harness import wait_until

# Several minutes of the log. A start that never ended drops out of it in time.
LOG_BYTES = 128 << 10
CALL = re.compile(r'msg="(?:CreateContainer within sandbox|StartContainer for) \\"(\w+)\\"(.*)')


def signal_kubelet(node, name):
    node.run("sh", "-c", f'kill -{name} "$(cat "$LAB_DIR/pids/kubelet")"')


@contextmanager
def kubelet_paused_between_starts(node, timeout_seconds):
    """The block begins with the kubelet stopped by SIGSTOP. It may replace the kubelet."""

    def pause():
        if _starts_under_way(node):
            return False
        signal_kubelet(node, "STOP")
        if _starts_under_way(node):
            signal_kubelet(node, "CONT")
            return False
        return True

    wait_until(f"{node.name} is starting no container", pause, timeout_seconds=timeout_seconds)
    try:
        yield
    finally:
        signal_kubelet(node, "CONT")


def _starts_under_way(node):
    """Each is known by its sandbox's ID until its container has one."""
    with (node.folder / "logs/containerd.log").open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_BYTES))
        text = log.read().decode(errors="replace")
    starts = set()
    for name, rest in CALL.findall(text):
        if re.search(r" (returns|failed)", rest):
            starts.discard(name)
            starts.update(re.findall(r'returns container id \\"(\w+)', rest))
        else:
            starts.add(name)
    return starts
