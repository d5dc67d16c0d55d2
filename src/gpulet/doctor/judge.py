"""Runs every check over the evidence. Nothing is read or printed here."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec.structs import replace

from gpulet.doctor.catalogue import CAUSES_FROM_AFAR, SILENT_CAUSES
from gpulet.doctor.checks import (
    claims,
    nodes,
    pod_messages,
    pod_on_node,
    pod_spec,
    toolkit,
    workloads,
)
from gpulet.doctor.checks.case import Case
from gpulet.doctor.checks.pending import explain_pending, shape_of
from gpulet.doctor.evidence import Evidence
from gpulet.doctor.folding import Located, fold, merged
from gpulet.doctor.objects import Pod
from gpulet.doctor.resources import gpus_offered, wants_gpu
from gpulet.doctor.wording import some
from gpulet.model.base import Value
from gpulet.model.findings import Finding, Severity, Unchecked

# Each kind of Pending pod is tried against every node.
MOST_PENDING_SHAPES = 20


class Diagnosis(Value, frozen=True):
    format_version: Literal[1]
    subject: str
    examined: str
    was_read: bool
    """If false, the lack of findings means nothing."""
    findings: tuple[Finding, ...]
    unchecked: tuple[Unchecked, ...]

    @property
    def is_well(self) -> bool:
        return self.was_read and not self.findings


def judge(evidence: Evidence) -> Diagnosis:
    shapes = _pending_by_shape(evidence.pods)
    about_pods = [
        *_pod_findings(evidence),
        *_findings_of_unread_pods(evidence),
        *(explain_pending(alike, evidence) for alike in shapes[:MOST_PENDING_SHAPES]),
    ]
    concerned = _concerned_nodes(evidence, about_pods)
    roots = fold(merged([*_node_findings(evidence, concerned), *about_pods]))
    unchecked = [*evidence.unchecked, *_unchecked_on_nodes(evidence, concerned)]
    if not evidence.target.is_wide:
        roots, others = _split_by_bearing(roots, about_pods, evidence)
        for other in others if any(wants_gpu(pod.spec) for pod in evidence.pods) else ():
            if other.severity is Severity.ERROR:
                why = f"see `gpulet doctor {other.subject}`"
                unchecked.append(Unchecked(f"whether {other.id} touches this pod's GPUs", why))
    if rest := sum(map(len, shapes[MOST_PENDING_SHAPES:])):
        unchecked.append(Unchecked(f"{rest:,} more Pending pods", "name one to have it explained"))
    if evidence.target.is_wide and any(pod.status.phase == "Running" for pod in evidence.pods):
        unchecked.append(Unchecked("the logs of running pods", "name one to have its log read"))
    return Diagnosis(
        1,
        evidence.target.subject,
        _examined(evidence),
        evidence.was_read,
        tuple(root.finding for root in roots),
        tuple(dict.fromkeys(unchecked)),
    )


def _pending_by_shape(pods: Iterable[Pod]) -> list[list[Pod]]:
    shapes = defaultdict(list)
    for pod in pods:
        if pod.is_unscheduled:
            shapes[shape_of(pod)].append(pod)
    return sorted(shapes.values(), key=len, reverse=True)


def _pod_findings(evidence: Evidence) -> Iterator[Located]:
    offered = frozenset(name for n in (evidence.nodes or {}).values() for name in gpus_offered(n))
    for pod in evidence.pods:
        case, node = Case(pod, pod.subject, evidence, offered), pod.spec.node_name
        checks = [*pod_spec.CHECKS, *pod_messages.CHECKS, claims.unprepared]
        checks += pod_on_node.CHECKS if node and not pod.has_ended else ()
        found = [each for check in checks for each in check(case)]
        if report := evidence.reports.get(node):
            own = report.pod_findings.get(pod.metadata.uid, ())
            found += [_reported(each, pod.subject, node, evidence) for each in own]
        yield from (Located(each, frozenset(filter(None, [node]))) for each in found)

    for workload in evidence.workloads:
        found = [each for check in workloads.CHECKS for each in check(workload, evidence)]
        if workload.missing_pods:
            unborn = Pod(workload.metadata, workload.spec.template.spec)
            case = Case(unborn, workload.subject, evidence, offered)
            found += [each for check in pod_spec.CHECKS for each in check(case)]
        yield from map(Located, found)


def _findings_of_unread_pods(evidence: Evidence) -> Iterator[Located]:
    """Without the cluster's list of pods, a node's word for its own is all there is."""
    if evidence.usage is not None or not evidence.target.is_wide:
        return
    for name, report in evidence.reports.items():
        for each in itertools.chain(*report.pod_findings.values()):
            subject = f"pod/{each.subject.removeprefix('pod/')}"
            yield Located(_reported(each, subject, name, evidence), frozenset([name]))


def _concerned_nodes(evidence: Evidence, about_pods: list[Located]) -> set[str]:
    if evidence.target.is_wide:
        return {*(evidence.nodes or ()), *evidence.reports}
    homes = {pod.spec.node_name for pod in evidence.pods}
    return homes.union(*(each.nodes for each in about_pods))


def _node_findings(evidence: Evidence, concerned: set[str]) -> Iterator[Located]:
    for name, report in evidence.reports.items():
        if name in concerned:
            for each in report.findings:
                found = _reported(each, f"node/{name}", name, evidence)
                yield Located(found, frozenset([name]), is_of_node=True)
    for node in evidence.gpu_nodes():
        for check in (*nodes.CHECKS, *toolkit.CHECKS) if node.name in concerned else ():
            for each in check(node, evidence):
                yield Located(each, frozenset([node.name]), is_of_node=True)


def _reported(finding: Finding, subject: str, node: str, evidence: Evidence) -> Finding:
    """A node may speak only of itself and its pods, and knows nothing of where it is read."""
    remedy, fix = finding.remedy, finding.fix
    if fix and fix.startswith("kubectl "):
        fix = evidence.kubectl() + fix.removeprefix("kubectl")
    elif fix:
        remedy += f". On {node}:"
    causes = (*finding.symptom_of, *CAUSES_FROM_AFAR.get(finding.id, "").split())
    return replace(finding, subject=subject, remedy=remedy, fix=fix, symptom_of=causes, symptoms=())


def _split_by_bearing(
    roots: list[Located], about_pods: list[Located], evidence: Evidence
) -> tuple[list[Located], list[Finding]]:
    """A well pod is not blamed for its node's faults, save those that it would not notice."""
    troubled = {name for each in about_pods for name in each.nodes}
    troubled.update(p.spec.node_name for p in evidence.pods if p.is_failing and wants_gpu(p.spec))
    silent = {
        (pod.spec.node_name, id)
        for pod in evidence.pods
        for id in SILENT_CAUSES[wants_gpu(pod.spec)]
    }
    bearing, others = [], []
    for root in roots:
        reaches = any(name in troubled or (name, root.finding.id) in silent for name in root.nodes)
        if reaches or not root.is_of_node:
            bearing.append(root)
        else:
            others.append(root.finding)
    return bearing, others


def _unchecked_on_nodes(evidence: Evidence, concerned: set[str]) -> Iterator[Unchecked]:
    gaps = defaultdict(list)
    for name in sorted(concerned.intersection(evidence.reports)):
        for gap in evidence.reports[name].unchecked:
            gaps[gap].append(name)
    unreported = Unchecked("the driver and runtime", "no agent reports; run `gpulet doctor` there")
    for node in evidence.gpu_nodes():
        doubt = evidence.doubts.get(node.name)
        if node.name in concerned and (doubt or node.name not in evidence.reports):
            gaps[doubt or unreported].append(node.name)
    return (Unchecked(f"{gap.what} on {some(names)}", gap.why) for gap, names in gaps.items())


def _examined(evidence: Evidence) -> str:
    target, pods = evidence.target, evidence.pods
    if target.kind == "pod":
        asks = not pods or any(wants_gpu(pod.spec) for pod in pods)
        return target.subject + ("" if asks else ", which has no GPU limit")
    if not target.is_wide:
        return f"{target.subject} (pods: {len(pods):,})"
    if evidence.nodes is None and evidence.reports:
        return f"node/{next(iter(evidence.reports))}"
    names = {node.name for node in evidence.gpu_nodes()}
    names.update(name for name in evidence.reports if evidence.facts(name).has_gpu)
    return f"{target.subject} (GPU nodes: {len(names):,}; GPU pods: {len(pods):,})"
