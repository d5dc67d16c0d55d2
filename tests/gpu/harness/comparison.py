"""Compares values that change from moment to moment with nvidia-smi's."""

from dataclasses import dataclass

from tests.gpu.harness.nvidia_smi import MISSING
from tests.gpu.harness.outcomes import not_applicable, not_checked

# On a real GPU a round takes about 5 s, and the duty cycle is a mean over 10 s.
ROUNDS = 5


@dataclass(frozen=True)
class Comparison:
    reference: object
    ours: object
    theirs: list

    @property
    def is_unconfirmed(self):
        return self.ours is not None and all(value is MISSING for value in self.theirs)

    @property
    def agrees(self):
        return self.reference.agrees(self.ours, self.theirs)

    def judge(self, record_property):
        """Ends the case unless both have the value and it is the same."""
        record_property("gpulet", self.ours)
        record_property("nvidiaSmi", self.theirs)
        if self.is_unconfirmed:
            not_checked("this driver's nvidia-smi does not show the value")
        assert self.agrees, f"gpulet reads {self.ours}, but nvidia-smi shows {self.theirs}"
        if all(value in (None, MISSING) for value in self.theirs):
            not_applicable("gpulet and nvidia-smi agree that this GPU has no such value")


def compare(one_round):
    """By name, the first comparison that agreed, or else the last one.

    A clock or a load can jump between two readings, while a wrong field or unit never agrees.
    """
    results = {}
    for _ in range(ROUNDS):
        results = one_round() | {name: each for name, each in results.items() if each.agrees}
        if all(each.agrees or each.is_unconfirmed for each in results.values()):
            break
    return results
