"""Finishes each container as the runtime creates it, where the runtime offers NRI."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from gpulet.agent.snapshot import Snapshot
from gpulet.hardware.machine import real_host
from gpulet.kubelet.plugin import KubeletSockets
from gpulet.model.cluster import Event, PodName
from gpulet.model.status import PluginState, ResourceStatus
from gpulet.system.logs import Notice, printable

if TYPE_CHECKING:
    from gpulet.agent.finisher import Finisher

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.05
CHECK_SECONDS = 1.0


class Containers:
    """Decides when the plugin runs. Until it does, none of its code is even imported."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        resources: Callable[[], tuple[ResourceStatus, ...]],
        sockets: KubeletSockets,
        record: Callable[[Event], None],
    ) -> None:
        self.state: str | None = None
        self.is_active = False
        self._snapshot, self._resources = snapshot, resources
        self._plugin_dir, self._record = sockets.registration.parent, record
        self._finisher: Finisher | None = None
        self._reason_to_wait: str | None = "waiting until the kubelet has the devices"
        self._registrations: dict[str, int] = {}
        self._notice = Notice(log)

    @property
    def pod_names(self) -> Mapping[str, PodName]:
        """The latest pods that the runtime has shown, by UID."""
        return self._finisher.pod_names if self._finisher else {}

    async def run(self) -> None:
        pause = FIRST_PAUSE_SECONDS
        while True:
            if socket := self._socket_to_serve():
                try:
                    await self._serve(socket)
                finally:
                    pause = FIRST_PAUSE_SECONDS if self.is_active else pause
                    self.is_active = False
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, CHECK_SECONDS)

    def _socket_to_serve(self) -> str | None:
        """Where the agent sees it. If there is none, `state` says why."""
        settings = self._snapshot().settings
        host = real_host(settings)
        if not settings.nri_socket:
            self.state = "off: --nri-socket is empty"
        elif not (socket := host.resolve(settings.nri_socket)):
            self.state = f"off: the runtime has no socket at {settings.nri_socket}"
        elif reason := self._why_not_in_charge():
            self.state = reason
        else:
            return host.seen(socket)
        return None

    def _why_not_in_charge(self) -> str | None:
        """A kubelet that is away changes nothing: the runtime may be creating containers still."""
        resources, earlier = self._resources(), self._registrations
        self._registrations = {status.name: status.registrations for status in resources}
        # A kubelet may have come and gone since the last look.
        has_registered = any(n > earlier.get(name, 0) for name, n in self._registrations.items())
        states = {status.state for status in resources}
        if PluginState.STANDING_BY in states:
            self._reason_to_wait = "off while another plugin serves the GPUs"
        elif has_registered or PluginState.REGISTERED in states:
            self._reason_to_wait = None
        return self._reason_to_wait

    async def _serve(self, socket: str) -> None:
        from gpulet.agent.finisher import Finisher
        from gpulet.runtime.nri.plugin import Disconnected, serve

        self._finisher = self._finisher or Finisher(self._snapshot, self._plugin_dir, self._record)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(serve(socket, self._finisher, self._on_connected)),
                    group.create_task(self._finisher.report_cuts()),
                ]
                while self._socket_to_serve() == socket:
                    await asyncio.sleep(CHECK_SECONDS)
                self._notice.report(f"NRI: {self.state}", logging.INFO)
                for task in tasks:
                    task.cancel()
        except* Disconnected as errors:
            self.state = f"reconnecting: {printable(str(errors.exceptions[0]))}"
            self._notice.report(f"NRI: {self.state}; containers start unadjusted meanwhile")

    def _on_connected(self, runtime: str) -> None:
        self.state, self.is_active = f"connected to {printable(runtime)}", True
        self._notice.report(f"NRI: {self.state}", logging.INFO)
