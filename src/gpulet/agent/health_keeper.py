"""Feeds the health rules, stores their verdicts and tells the cluster."""

from collections.abc import Callable
from pathlib import Path

from gpulet.agent.snapshot import Snapshot
from gpulet.model.cluster import Condition, Event, NodeView
from gpulet.model.hardware import XidEvent
from gpulet.model.health import Action, Fault, GpuHealth, Observation
from gpulet.policy import xids


class HealthKeeper:
    def __init__(
        self,
        state_dir: Path,
        snapshot: Callable[[], Snapshot],
        *,
        on_change: Callable[[], None],
        record: Callable[[Event], None],
    ) -> None:
        self._on_change = on_change
        self._xids: dict[str, str] = {}
        self._unreachable: dict[str, str] = {}
        self.problem: str | None = None
        self.condition: Condition | None = None

    @property
    def health(self) -> dict[str, GpuHealth]:
        causes = self._unreachable | self._xids
        return {uuid: GpuHealth(Fault("xid", cause, "", 0)) for uuid, cause in causes.items()}

    def observe(self, observation: Observation) -> None:
        self._unreachable = observation.inventory.unreachable

    def on_xid(self, event: XidEvent) -> None:
        if xids.is_fatal(event.code):
            self._xids[event.uuid] = f"XID {event.code}"
            self._on_change()

    def on_node(self, node: NodeView) -> None: ...

    async def command(self, action: Action, gpu: str) -> str:
        return ""

    async def run(self) -> None: ...
