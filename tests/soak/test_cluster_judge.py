"""The soak on the real cluster notices each kind of loss."""

import pytest

from tests.cluster.soak.layout import UUIDS
from tests.cluster.soak.losses import Judge
from tests.cluster.soak.pods import KIND_LABEL


def look(at, *gpus, cuda="loaded"):
    lines = [f"GPU 0: NVIDIA H100 (UUID: {UUIDS[index]})" for index in gpus]
    return "\n".join([f"time {at}", *lines, f"libcuda.so.1: {cuda}", ""])


def pod(message, name="pod", kind="plain", phase="Succeeded", restarts=0):
    state = {"terminated": {"exitCode": 0, "message": message}}
    container = {"name": "main", "restartCount": restarts, "state": state, "lastState": {}}
    return {
        "metadata": {"name": name, "labels": {KIND_LABEL: kind}},
        "spec": {"nodeName": "lab-2"},
        "status": {"phase": phase, "containerStatuses": [container]},
    }


def losses(*pods):
    judge = Judge()
    for each in pods:
        judge.observe(each)
    judge.check_gpus()
    return [loss.what for loss in judge.losses.values()]


SOUND = look(1, 2) + look(5, 2)
WRONG = ["got the wrong GPU"]


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([pod(SOUND), pod(look(6, 2) + look(7, 2), name="later")], []),
        ([pod(look(1, 1) + look(5, 1), name, "replica") for name in "ab"], []),
        ([pod(SOUND, phase="Failed")], ["failed"]),
        ([pod(SOUND, restarts=1)], ["restarted"]),
        ([pod(SOUND), pod(look(4, 2) + look(7, 2), name="overlapping")], WRONG),
        ([pod(look(1) + look(5))], WRONG),
        ([pod(look(1, 2, 3) + look(5, 2, 3))], WRONG),
        ([pod(look(1, 2) + look(5, 3))], WRONG),
        ([pod(look(1, 2) + look(5, 2, cuda="failed"))], WRONG),
        ([pod(SOUND, kind="dra")], WRONG),
        ([pod(look(1, 0) + look(5, 0), kind="mig")], WRONG),
        ([pod(look(1, 1) + look(5, 1), kind="mps")], WRONG),
        ([pod("")], WRONG),
    ],
)
def test_pods_are_judged_by_their_status_and_by_what_they_saw(pods, expected):
    assert losses(*pods) == expected
