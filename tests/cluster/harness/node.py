"""The nodes that a test adds to the lab's first."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .commands import get_object, kubectl, run


@dataclass(frozen=True)
class Node:
    """A node of `add-node`."""

    number: int

    @property
    def name(self):
        return f"lab-{self.number}"

    @property
    def folder(self):
        """The node's own $LAB_DIR, which holds `logs/` and `pids/`."""
        return Path(os.environ["LAB_DIR"], "nodes", str(self.number))

    def get(self):
        return get_object("node", self.name)

    def run(self, *command, **options):
        """Run a command on the node, and return what it printed."""
        return run("on-node", str(self.number), *command, **options)

    def path(self, path):
        """Where the first node finds this node's file. Absolute links do not lead to the node."""
        pid = (self.folder / "pid").read_text().strip()
        return Path("/proc", pid, "root", Path(path).relative_to("/"))


@contextmanager
def added_nodes(count):
    """Starts the nodes from `lab-2` on, all at once. Leaving the `with` block removes them."""
    nodes = [Node(number) for number in range(2, 2 + count)]
    with ExitStack() as undo:
        for node in nodes:
            undo.callback(run, "remove-node", str(node.number))
        with ThreadPoolExecutor() as pool:
            list(pool.map(_start, nodes))
        yield nodes


@contextmanager
def without_first_node():
    """Keeps new pods off the first node. An agent there would see the other nodes' processes."""
    taint = ("taint", "node", os.environ["NODE_NAME"])
    kubectl(*taint, "lab.test/control-plane:NoSchedule")
    try:
        yield
    finally:
        kubectl(*taint, "lab.test/control-plane-")


def _start(node):
    run("add-node", str(node.number), timeout_seconds=200)
