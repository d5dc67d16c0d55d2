"""Explains a pod whose ResourceClaim is not allocated, or cannot be prepared."""

from collections import Counter
from collections.abc import Iterator

from gpulet.doctor.catalogue import finding
from gpulet.doctor.checks.case import Case
from gpulet.doctor.claims import PREPARE_FAILED, Claims, Wish
from gpulet.doctor.objects import Pod
from gpulet.doctor.wording import some
from gpulet.errors import suggest
from gpulet.model.findings import Finding

CLASS_TYPES = {"gpu.nvidia.com": "gpu", "mig.nvidia.com": "mig"}
NONE_PUBLISHED = {
    "gpu": "Set dra.devices on a GPU node. If it is set, `gpulet status` there says what is wrong.",
    "mig": "Turn on the feature gate DRAPartitionableDevices, or make MIG instances beforehand.",
}


def unallocated(pod: Pod, claims: Claims) -> Finding | None:
    """`None` if something else keeps the pod from being scheduled."""
    for name, claim in claims.of(pod).items():
        if claim is None:
            lines = [f"it names {name}, and has no claim from that"]
            return finding("claim-missing", pod.subject, lines, "Create it in the pod's namespace.")
        for request in () if claim.status.allocation else claim.spec.devices.requests:
            obstacles = [_obstacle(wish, pod, claims) for wish in request.wishes]
            if all(obstacles):
                found = list(filter(None, obstacles))
                lines = [f"{name}, request {request.name}: {why}" for why, _ in found]
                return finding("claim-unallocated", pod.subject, lines, found[0][1])
    return None


def _obstacle(wish: Wish, pod: Pod, claims: Claims) -> tuple[str, str] | None:
    """What stands in the way, and the remedy. CEL is not evaluated."""
    name, kind = wish.device_class_name, CLASS_TYPES.get(wish.device_class_name)
    if claims.classes is not None and name not in claims.classes:
        remedy = "Install gpulet's chart with dra.devices or dra.enabled."
        if claims.classes and not kind:
            remedy = f"Correct its deviceClassName: {suggest(name, sorted(claims.classes))}"
        return f"there is no DeviceClass {name}", remedy
    if kind is None or claims.published is None:
        return None
    if not (published := claims.published.get(kind)):
        return f"no node publishes a device of the class {name}", NONE_PUBLISHED[kind]
    if (most := max(published.values())) < wish.count:
        why = f"it asks for {wish.count} devices, and no node publishes more than {most}"
        return why, "Ask for fewer, or bring unhealthy GPUs back: all come from one node."
    free = published - (Counter() if wish.admin_access else claims.taken[kind])
    if (most := max(free.values(), default=0)) < wish.count:
        why = f"it asks for {wish.count}, and other claims leave at most {most} free on a node"
        return why, "Wait for a holder to end, stop one, or add a node."
    if not any("cannot allocate" in each.message for each in pod.status.conditions):
        return None
    why = f"the scheduler finds that no unallocated device of {some(sorted(free))} will do"
    why += "".join(f"; it selects by {each.cel.expression}" for each in wish.selectors)
    return why, (
        "Compare its selectors and constraints with `kubectl get resourceslices -o yaml`. "
        "An unhealthy device is not listed, and one that overlaps a slice in use is not free."
    )


def unprepared(case: Case) -> Iterator[Finding]:
    events = case.evidence.events.get(case.pod.metadata.uid, ())
    if said := [event.message for event in events if event.reason == PREPARE_FAILED]:
        remedy = "Follow the message. If it names no reason, see that the agent runs on the node."
        yield finding("claim-unprepared", case.subject, [f"the kubelet says: {said[-1]}"], remedy)
