"""Finishes each container as the runtime creates it, where the runtime offers NRI."""

from collections.abc import Callable

from gpulet.agent.snapshot import Snapshot
from gpulet.kubelet.plugin import KubeletSockets
from gpulet.kubelet.plugins import Plugins
from gpulet.model.cluster import Event


class Containers:
    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        plugins: Plugins,
        sockets: KubeletSockets,
        record: Callable[[Event], None],
    ) -> None:
        self.state: str | None = None

    async def run(self) -> None: ...
