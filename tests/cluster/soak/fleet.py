"""Three real nodes that run the chart, and a current view of them."""

import io
import json
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

import yaml

from tests.support import booted

from ..harness import added_nodes, kubectl, wait_until
from ..harness.api import Watch
from ..harness.chart import Release
from ..harness.node import without_first_node
from . import layout
from .logs import Logs
from .losses import Judge
from .pods import CLAIM_TEMPLATE

STATE_DIR = "/var/lib/gpulet"
KUBELET_CONFIG = Path("/var/lib/kubelet/config.yaml")
KUBELET_SETTINGS = {
    # At this level it logs each registration and each pod that it refuses.
    "logging": {"verbosity": 2},
    # This is also the deadline of each update, and the lab's usual one is too short on a busy node.
    "nodeStatusUpdateFrequency": "2s",
}
# Nothing on a healthy node takes this long, even on a busy machine.
STUCK_SECONDS = 60


class Fleet:
    """The nodes, their logs, and what the API server says of them and of every pod."""

    def __init__(self, nodes, undo):
        self.nodes = nodes
        self.judge = Judge()
        self.logs = Logs(nodes)
        undo.callback(self.logs.close)
        self._pods = undo.enter_context(Watch("/api/v1/pods", self.judge.observe))
        self._nodes = undo.enter_context(Watch("/api/v1/nodes"))

    def pods(self):
        return self._pods.objects()

    def agent_pods(self):
        return [
            pod
            for pod in self.pods().values()
            if pod["metadata"].get("labels", {}).get("app.kubernetes.io/component") == "agent"
        ]

    def missing_resources(self, config):
        """The node and name of each resource of the config that is not allocatable."""
        nodes = self._nodes.objects()
        return [
            (node.name, resource)
            for node in self.nodes
            for resource in config.resources(node.name)
            if node.name not in nodes
            or nodes[node.name]["status"]["allocatable"].get(resource, "0") == "0"
        ]


@contextmanager
def running_fleet():
    """The chart has its default values, but for the simulated GPUs and their config."""
    config = layout.Config()
    release = Release(
        simulate=layout.PROFILE, hostPaths={"stateDir": STATE_DIR}, config={"map": config.files()}
    )
    with ExitStack() as undo:
        undo.enter_context(without_first_node())
        nodes = undo.enter_context(added_nodes(len(layout.FILE_OF_NODE)))
        for node in nodes:
            _prepare(node)
        release.__enter__()
        undo.callback(_uninstall, release)
        kubectl("create", "--filename=-", stdin=json.dumps(CLAIM_TEMPLATE))
        undo.callback(kubectl, "delete", "pods,resourceclaimtemplates", "--all", "--force")
        fleet = Fleet(nodes, undo)
        wait_until(
            "every resource is allocatable",
            lambda: not fleet.missing_resources(config),
            explain=lambda: (fleet.missing_resources(config), release.kubectl("describe", "pods")),
            timeout_seconds=2 * STUCK_SECONDS,
        )
        yield fleet


def _prepare(node):
    simulated = booted(node.path(STATE_DIR), layout.PROFILE)
    for index in layout.MIG_GPUS:
        simulated.set_mig(str(index), layout.MIG_DEVICES)
    kubectl("label", "node", node.name, f"{layout.CONFIG_LABEL}={layout.FILE_OF_NODE[node.name]}")
    config = node.path(KUBELET_CONFIG)
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | KUBELET_SETTINGS))
    node.run("lab-service", "restart", "kubelet")


def _uninstall(release):
    # The soak's report has the lines of the logs that matter.
    with redirect_stdout(io.StringIO()):
        release.__exit__()
