"""Resets a GPU that needs it, once its pods are gone."""

from collections.abc import Callable

from gpulet.agent.health_keeper import HealthKeeper
from gpulet.agent.holders import Holders
from gpulet.agent.node_report import NodeReport
from gpulet.agent.snapshot import Snapshot
from gpulet.hardware.monitor import Monitor


class Repairer:
    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        health: HealthKeeper,
        monitor: Monitor,
        holders: Holders,
        report: NodeReport,
    ) -> None: ...

    async def run(self) -> None: ...
