"""Collects readings, and serves them as metrics."""

from collections.abc import Callable

from gpulet.agent.snapshot import Snapshot
from gpulet.hardware.monitor import Monitor
from gpulet.model.status import Status
from gpulet.model.usage import Usage


class Exporter:
    def __init__(
        self, snapshot: Callable[[], Snapshot], status: Callable[[], Status], monitor: Monitor
    ) -> None:
        self.usage: dict[str, Usage] = {}
        self.problem: str | None = None

    def count_allocation(self, resource: str, seconds: float, granted: bool) -> None: ...

    async def freshen(self) -> None: ...

    async def run(self) -> None: ...
