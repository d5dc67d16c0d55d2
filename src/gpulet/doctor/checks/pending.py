"""Explains an unscheduled pod node by node, and takes its remedy from the nearest miss."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpulet.config.quantities import UNIT
from gpulet.config.settings import Settings
from gpulet.doctor.catalogue import finding
from gpulet.doctor.checks import fit
from gpulet.doctor.checks.claims import unallocated
from gpulet.doctor.checks.fit import Kind, Obstacle
from gpulet.doctor.evidence import Evidence
from gpulet.doctor.folding import Located
from gpulet.doctor.objects import Node, Pod
from gpulet.doctor.resources import means_gpu, requests
from gpulet.doctor.wording import as_json, counted, some

MOST_NODES_SINGLY = 10
MOST_GROUPS = 12
MOST_HOLDERS = 8
# Taints that stand for a state of the node, which a toleration would only paper over.
STATE_TAINTS = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", Settings.startup_taint)

CONCLUSIONS = {
    Kind.IN_USE: (
        "pending-in-use",
        "Wait for a holder to end, stop one, share GPUs or add a node.",
    ),
    Kind.OTHER_RESOURCE: ("pending-other-resource", "Ask for less, or move pods off {node}."),
    Kind.CORDON: ("pending-cordon", "Uncordon {node} once its maintenance is over."),
    Kind.TAINT: ("pending-taint", "Tolerate the taint of {node}, in the pod's template as well."),
    Kind.UNHEALTHY: ("pending-unhealthy", "Bring the GPUs of {node} back, or ask for fewer."),
    Kind.SELECTOR: ("pending-selector", "Correct the selector or affinity, or label {node}."),
    Kind.TOO_LARGE: ("pending-too-large", "Ask for fewer: a pod's GPUs all come from one node."),
    Kind.NO_GPUS: ("pending-no-gpus", "Add a GPU node, and run `gpulet agent` or a plugin on it."),
}


class Verdict(NamedTuple):
    node: Node
    obstacles: tuple[Obstacle, ...]

    @property
    def distance(self) -> list[Kind]:
        """Compares by the worst obstacle first."""
        return sorted((obstacle.kind for obstacle in self.obstacles), reverse=True)


def shape_of(pod: Pod) -> object:
    """Equal for pods that every node judges alike."""
    spec = pod.spec
    rules = [spec.node_selector, spec.affinity, spec.tolerations, spec.scheduling_gates]
    return as_json([pod.metadata.namespace, requests(spec), spec.resource_claims, *rules])


def explain_pending(alike: list[Pod], evidence: Evidence) -> Located:
    pod = alike[0]
    asked, usage = requests(pod.spec), evidence.usage or {}
    gpus = {name: n // UNIT for name, n in asked.items() if means_gpu(name)}
    otherwise = "devices by a claim" if pod.spec.resource_claims else "no GPU"
    lines = [f"it asks for {counted(gpus) or otherwise}"]
    if alike[1:]:
        lines.append(f"so do {some([other.metadata.name for other in alike[1:]])}")
    if gates := [gate.name for gate in pod.spec.scheduling_gates]:
        lines.append(f"it has the scheduling gates {some(gates)}")
        return Located(finding("pending", pod.subject, lines, "Wait for, or ask, their owner."))
    if evidence.claims and (found := unallocated(pod, evidence.claims)):
        return Located(found)

    verdicts = [
        Verdict(
            node,
            (
                *fit.placement_obstacles(pod.spec, node),
                *fit.resource_obstacles(asked, node, usage.get(node.name, {})),
            ),
        )
        for node in (evidence.nodes or {}).values()
    ]
    verdicts.sort(key=lambda verdict: (verdict.distance, verdict.node.name))
    lines += _node_lines(verdicts, set(gpus), evidence)
    if not verdicts or not verdicts[0].obstacles:
        said = (c.message for c in pod.status.conditions if c.type == "PodScheduled" and c.message)
        lines.append(f"the scheduler says: {next(said, 'nothing yet')}")
        remedy = "Follow the scheduler's message. If it has none, check that it runs."
        return Located(finding("pending", pod.subject, lines, remedy))

    node, worst = verdicts[0].node, verdicts[0].distance[0]
    id, remedy = CONCLUSIONS[worst]
    remedy, fix = remedy.format(node=node.name), None
    if worst is Kind.CORDON:
        fix = evidence.kubectl("uncordon", node.name)
    elif worst is Kind.TAINT:
        remedy, fix = _tolerating(pod, node, evidence, remedy)
    return Located(finding(id, pod.subject, lines, remedy, fix), _ailing(verdicts))


def _ailing(verdicts: list[Verdict]) -> frozenset[str]:
    """The nodes that the pod may use, and whose own findings may tell why they cannot serve it."""
    states = {Kind.NO_GPUS, Kind.UNHEALTHY}
    return frozenset(
        verdict.node.name
        for verdict in verdicts
        if states.intersection(kinds := verdict.distance) and Kind.SELECTOR not in kinds
    )


def _tolerating(pod: Pod, node: Node, evidence: Evidence, remedy: str) -> tuple[str, str | None]:
    taints = [taint for taint in fit.untolerated(pod.spec, node) if taint != fit.CORDON]
    if state := next((taint for taint in taints if taint.key.startswith(STATE_TAINTS)), None):
        return f"Repair {node.name}: the taint {state.key} goes by itself once it is well.", None
    patch: list[object] = []
    if not pod.spec.tolerations:
        patch.append({"op": "add", "path": "/spec/tolerations", "value": []})
    for taint in taints:
        toleration = {"key": taint.key, "operator": "Exists", "effect": taint.effect}
        patch.append({"op": "add", "path": "/spec/tolerations/-", "value": toleration})
    words = ("patch", "pod", pod.metadata.name, "--type=json", "-p", as_json(patch))
    return remedy, evidence.kubectl(*words, namespace=pod.metadata.namespace)


def _node_lines(verdicts: list[Verdict], gpus: set[str], evidence: Evidence) -> Iterator[str]:
    groups: dict[object, list[Verdict]] = defaultdict(list)
    for verdict in verdicts:
        is_grouped = len(verdicts) > MOST_NODES_SINGLY
        groups[verdict.obstacles if is_grouped else verdict.node.name].append(verdict)
    room = "has room" if evidence.usage is not None else "has room, unless other pods fill it"
    for group in list(groups.values())[:MOST_GROUPS]:
        (first, obstacles), names = group[0], [verdict.node.name for verdict in group]
        who = f"each of {len(names):,} nodes ({some(names)})" if names[1:] else first.name
        yield f"{who} {'; '.join(obstacle.text for obstacle in obstacles) or room}"
        holders = [
            f"{holder.pod} ({count})"
            for holder in evidence.holders.get(first.name, ())
            if (count := sum(holder.gpus.get(name, 0) for name in gpus))
        ]
        if holders and {Kind.IN_USE, Kind.UNHEALTHY}.intersection(group[0].distance):
            yield f"  held on {first.name} by {some(holders, MOST_HOLDERS)}"
    if rest := sum(map(len, list(groups.values())[MOST_GROUPS:])):
        yield f"{rest:,} more nodes are further from fitting"
