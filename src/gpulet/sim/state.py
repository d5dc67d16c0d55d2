"""A simulated node's changing state, which the agent, its worker and `gpulet sim` share."""

import enum
from pathlib import Path
from typing import Literal

import msgspec

from gpulet.model.base import Value
from gpulet.sim.profile import DriverProfile, Profile

STATE_FILE = "state/node.json"
EVENTS_FILE = "state/events.jsonl"


class Fault(enum.StrEnum):
    LOST = "lost"
    HANG = "hang"
    CRASH = "crash"


class NodeState(Value, frozen=True):
    format_version: Literal[1]
    profile: Profile
    driver: DriverProfile | None
    """What is installed."""
    module_version: str | None
    """What the kernel has loaded."""
    faults: dict[str, Fault] = {}
    """By UUID."""


class SimulatedEvent(Value, frozen=True):
    uuid: str
    code: int


def read_state(root: Path) -> NodeState:
    return msgspec.json.decode((root / STATE_FILE).read_bytes(), type=NodeState)
