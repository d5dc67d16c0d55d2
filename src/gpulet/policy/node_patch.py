"""What to change on a Node, and what to leave to its other writers."""

from typing import Any

from gpulet.model.cluster import NodeState, NodeView, NodeWishes
from gpulet.policy.labels import PRESENT_LABEL, is_feature_label

# A named instance of Node Feature Discovery puts its name and a dot in front.
NFD_CLAIMS = "nfd.node.kubernetes.io/feature-labels"


def node_patch(node: NodeState, wishes: NodeWishes) -> dict[str, Any] | None:
    """A JSON merge patch, if anything differs.

    It names the version that it was made for, so the API server refuses it if the Node has
    changed since. A merge patch replaces the whole list of taints and would undo that change.
    """
    changes = {
        "labels": {} if wishes.labels is None else _label_changes(node.view, wishes.labels),
        "annotations": dict(wishes.annotations.items() - node.view.annotations.items()),
    }
    metadata = {field: change for field, change in changes.items() if change}
    patch: dict[str, Any] = {"metadata": {"resourceVersion": node.resource_version, **metadata}}
    taints = [taint for taint in node.taints if taint["key"] != wishes.taint_to_lift]
    if len(taints) < len(node.taints) and wishes.serving <= node.allocatable:
        patch["spec"] = {"taints": taints}
    return patch if metadata or "spec" in patch else None


def _label_changes(node: NodeView, wanted: dict[str, str]) -> dict[str, str | None]:
    keys = set(filter(is_feature_label, node.labels.keys() | wanted.keys())) - _claimed(node)
    return {key: wanted.get(key) for key in sorted(keys) if wanted.get(key) != node.labels.get(key)}


def _claimed(node: NodeView) -> set[str]:
    claimed = {
        key
        for name, keys in node.annotations.items()
        if f".{name}".endswith(f".{NFD_CLAIMS}")
        for key in keys.split(",")
    }
    if node.labels.get(PRESENT_LABEL, "true") != "true":
        claimed.add(PRESENT_LABEL)
    return claimed
