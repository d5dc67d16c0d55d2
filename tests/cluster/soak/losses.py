"""Judges pods by their status alone. Nothing that a disruption did is excused."""

import itertools
import re
import time
from collections import Counter
from dataclasses import dataclass, field

from . import layout
from .pods import KIND_LABEL, KINDS

MESSAGE_LENGTH = 300


@dataclass(frozen=True)
class Loss:
    """A pod that failed, restarted, got the wrong GPU or was stuck."""

    pod: dict
    what: str
    why: str
    noticed_at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Use:
    """The time for which a container had a GPU or a MIG device to itself."""

    pod: dict
    device: str
    start: float
    end: float


class Judge:
    """Is shown every state of every pod, and keeps each pod's first loss."""

    def __init__(self):
        self.losses = {}
        """By the pod's name."""
        self._succeeded = {}
        self._uses = []

    def lose(self, pod, what, why):
        self.losses.setdefault(name_of(pod), Loss(pod, what, why))

    def observe(self, pod):
        status = pod["status"]
        is_deleted = "deletionTimestamp" in pod["metadata"]
        if status["phase"] == "Failed" or status.get("reason") == "UnexpectedAdmissionError":
            self.lose(pod, "failed", describe(pod))
        elif status["phase"] == "Succeeded" and name_of(pod).startswith("long-") and not is_deleted:
            # The kubelet stops a running pod that it refuses, and the pod's script then exits 0.
            self.lose(pod, "was stopped", describe(pod))
        elif any(each["restartCount"] for each in container_statuses(pod)):
            self.lose(pod, "restarted", describe(pod))
        elif status["phase"] == "Succeeded" and kind_of(pod):
            self._succeeded[name_of(pod)] = pod

    def check_gpus(self):
        """Once every pod has ended: reads what each container saw."""
        for pod in self._succeeded.values():
            if why := self._wrong_gpu(pod):
                self.lose(pod, "got the wrong GPU", why)
        for one, other in itertools.combinations(self._uses, 2):
            is_same = one.device == other.device and node_of(one.pod) == node_of(other.pod)
            if is_same and one.start < other.end and other.start < one.end:
                why = f"{name_of(other.pod)} had {one.device} at the same time"
                self.lose(one.pod, "got the wrong GPU", why)

    def sound_pods(self):
        """How many GPU pods of each kind ran to their end with no loss."""
        return Counter(
            kind_of(pod).name for name, pod in self._succeeded.items() if name not in self.losses
        )

    def _wrong_gpu(self, pod):
        kind, seen = kind_of(pod), set()
        for status in container_statuses(pod):
            if kind.name == "sidecar" and status["name"] == "main":
                continue
            message = status["state"].get("terminated", {}).get("message", "")
            looks = re.findall(r"^time (\S+)\n((?:(?!time ).*\n)*)", message, re.MULTILINE)
            if len(looks) != 2 or not all(_is_right(kind, text) for _, text in looks):
                return f"the container {status['name']} saw {message!r}"
            seen |= {_uuids(text)[-1] for _, text in looks}
            if len(seen) > 1:
                return f"it was given one device, and saw {sorted(seen)}"
            if not kind.is_shared:
                self._uses.append(Use(pod, *seen, *(float(at) for at, _ in looks)))
        return None


def _uuids(text):
    return re.findall(r"UUID: ((?:GPU|MIG)-[\w-]+)", text)


def _is_right(kind, text):
    uuids = _uuids(text)
    expected = ["GPU", "MIG"] if kind.resource == layout.MIG else ["GPU"]
    return (
        [uuid[:3] for uuid in uuids] == expected
        and uuids[0] in (layout.UUIDS[index] for index in kind.gpus)
        and "libcuda.so.1: loaded" in text
        and ("MPS is there" in text) == (kind.resource == layout.MPS)
    )


def name_of(pod):
    return pod["metadata"]["name"]


def node_of(pod):
    return pod["spec"].get("nodeName")


def kind_of(pod):
    """None unless it is one of the soak's GPU pods."""
    return KINDS.get(pod["metadata"].get("labels", {}).get(KIND_LABEL))


def container_statuses(pod):
    status = pod["status"]
    return status.get("initContainerStatuses", []) + status.get("containerStatuses", [])


def describe(pod):
    """Everything that the pod's status says about why it is as it is."""
    status = pod["status"]
    parts = [status["phase"], status.get("reason"), status.get("message")]
    parts += [each.get("message") for each in status.get("conditions", [])]
    for container in container_statuses(pod):
        for state, details in [*container["lastState"].items(), *container["state"].items()]:
            facts = {key: details[key] for key in ("exitCode", "reason") if key in details}
            if details.get("exitCode") != 0 and "message" in details:
                facts["message"] = details["message"][-MESSAGE_LENGTH:]
            parts.append(f"{container['name']} {state} {facts}")
    return "; ".join(dict.fromkeys(filter(None, parts)))
