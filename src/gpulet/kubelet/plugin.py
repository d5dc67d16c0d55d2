"""Keeps one resource registered with the kubelet.

The kubelet never reopens a stream that ended, and deletes every socket when it starts. It also
keys plugins by resource name: when any stream of a resource ends, it drops whichever plugin
registered last, and does not go back to an earlier one whose stream is still open.
"""

import asyncio
import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import grpc

from gpulet.kubelet import rpc
from gpulet.kubelet.api import device_plugin_pb2 as api
from gpulet.kubelet.neighbours import Neighbours, is_same_agent, look_around, socket_name
from gpulet.kubelet.pod_resources import healthy_ids
from gpulet.kubelet.service import OPTIONS, Listeners, PluginService, Voice
from gpulet.model.offers import Offer
from gpulet.model.status import PluginState, ResourceStatus
from gpulet.system.files import file_revision
from gpulet.system.logs import Notice
from gpulet.system.tasks import Alarm

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
AUDIT_SECONDS = 5
FIRST_RETRY_SECONDS = 0.002
REGISTER_DEADLINE_SECONDS = 10
STREAM_DEADLINE_SECONDS = 10
QUIET_WAIT_SECONDS = 0.2


@dataclass(frozen=True)
class KubeletSockets:
    registration: Path
    pod_resources: Path


class Plugin:
    def __init__(
        self, offer: Offer, sockets: KubeletSockets, started_at: float, listeners: Listeners
    ) -> None:
        self.alarm = Alarm()
        self.service = PluginService(offer, self.alarm.ring, listeners)
        self._registrations = 0
        self._resource = offer.resource
        self._kubelet = sockets
        self._socket = sockets.registration.with_name(socket_name(offer.resource, started_at))
        self._server: grpc.aio.Server | None = None
        self._state = PluginState.WAITING
        self._reason: str | None = "not registered yet"
        self._notice = Notice(log)
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._sockets_changed = False

    def status(self) -> ResourceStatus:
        devices = self.service.offer.devices
        capacity = sum(device.capacity for device in devices)
        healthy = sum(device.capacity for device in devices if not device.withheld)
        return ResourceStatus(
            self._resource, capacity, healthy, self._state, self._reason, self._registrations
        )

    async def run(self) -> None:
        try:
            while True:
                earlier_streams = self.service.streams_opened
                if await self._register():
                    self._registrations += 1
                    registered_at = time.monotonic()
                    cause = await self._stay_registered(earlier_streams)
                    log.info("%s: %s", self._resource, cause)
                    self._state, self._reason = PluginState.WAITING, cause
                    await self._stop_serving()
                    if time.monotonic() - registered_at > self._retry_seconds * 10:
                        self._retry_seconds = FIRST_RETRY_SECONDS
                    await asyncio.sleep(self._next_pause())
                else:
                    await self.alarm.sleep(self._next_pause())
        finally:
            await self._stop_serving()

    def _next_pause(self) -> float:
        """Short at first: a starting kubelet has its socket a moment before it listens."""
        pause = self._retry_seconds
        self._retry_seconds = min(pause * 2, CHECK_SECONDS)
        return pause

    def folder_changed(self, names: Collection[str]) -> None:
        sockets = {name for name in names if name.endswith(".sock")}
        sockets.discard(self._kubelet.registration.name)
        self._sockets_changed |= not all(is_same_agent(name, self._socket.name) for name in sockets)
        if not self._kubelet.registration.exists():
            self._retry_seconds = FIRST_RETRY_SECONDS
        self.alarm.ring()

    async def _register(self) -> bool:
        kubelet = self._kubelet.registration
        if not kubelet.exists():
            return self._wait(f"no kubelet at {kubelet}; start it, or correct --kubelet-socket")
        neighbours = self._look_around()
        if reason := self._reason_to_stand_by(
            neighbours, await self._is_served_by_stranger(neighbours)
        ):
            await self._stop_serving()
            return self._wait(reason, PluginState.STANDING_BY)
        request = api.RegisterRequest(
            version=rpc.API_VERSION,
            endpoint=self._socket.name,
            resource_name=self._resource,
            options=OPTIONS,
        )
        self.service.set_voice(Voice.FULL)
        try:
            if not (self._server and self._socket.exists()):
                await self._stop_serving()
                self._server = await rpc.serve(self._socket, self.service.handlers())
            async with rpc.connect(kubelet) as channel:
                await rpc.REGISTER.call(channel, request, REGISTER_DEADLINE_SECONDS)
        except OSError as error:
            return self._wait(f"{error}; run the agent as root, with that folder writable")
        except rpc.CallFailed as error:
            if error.unreachable:
                return self._wait(f"the kubelet does not answer at {kubelet}; check that it runs")
            return self._wait(f"the kubelet refused the registration: {error}")
        self._state, self._reason = PluginState.WAITING, "the kubelet is not watching yet"
        return True

    async def _stay_registered(self, earlier_streams: int) -> str:
        """Returns why a new registration is needed.

        A stream or a neighbour can come and go between two looks, so each leaves a mark.
        """
        deadline = time.monotonic() + STREAM_DEADLINE_SECONDS
        kubelet = file_revision(self._kubelet.registration)
        is_usurped = seems_dropped = False
        seen = self._look_around()
        audit_at = time.monotonic() + CHECK_SECONDS if seen.strangers else math.inf
        while True:
            if not self._socket.exists() or file_revision(self._kubelet.registration) != kubelet:
                return "the kubelet restarted, or a socket was deleted"
            was_watched = self.service.streams_opened > earlier_streams
            if not self.service.is_watched and (was_watched or time.monotonic() > deadline):
                return "the kubelet stopped watching"
            neighbours = self._look_around()
            if seen.contenders - neighbours.contenders:
                return "another plugin for this resource has left"
            if neighbours != seen or self._sockets_changed:
                # A stranger may have taken the resource, or left it. Give the kubelet a moment.
                seen, audit_at = neighbours, time.monotonic() + QUIET_WAIT_SECONDS
                self._sockets_changed = False
            elif was_watched and time.monotonic() > audit_at:
                listed = await healthy_ids(self._kubelet.pod_resources, self._resource)
                if listed == set() and (is_usurped or (seems_dropped and self._is_serving())):
                    return "the kubelet dropped this resource when another plugin left"
                # It may only be behind with a listing, and hanging up can fail an admission.
                seems_dropped = listed == set() and self._is_serving()
                is_settled = listed is not None and not neighbours.strangers
                pause = math.inf if is_settled else AUDIT_SECONDS
                audit_at = time.monotonic() + (QUIET_WAIT_SECONDS if seems_dropped else pause)
                is_foreign = is_usurped if listed is None else not self.service.knows(listed)
                is_usurped = is_foreign and listed != set() and bool(neighbours.strangers)
            if reason := self._reason_to_stand_by(neighbours, is_usurped):
                # Hanging up would make the kubelet drop a newcomer that serves the same resource.
                is_shared = is_usurped or neighbours.superiors & neighbours.same_resource
                self.service.set_voice(Voice.SILENT if is_shared else Voice.EMPTY)
                self._wait(reason, PluginState.STANDING_BY)
            elif self._state is PluginState.STANDING_BY:
                return "the other plugin has left"
            elif was_watched and self._state is PluginState.WAITING:
                self._state, self._reason = PluginState.REGISTERED, None
                self._notice.report(None)
                log.info("%s: registered with the kubelet", self._resource)
            await self.alarm.sleep(CHECK_SECONDS)

    def _look_around(self) -> Neighbours:
        return look_around(self._kubelet.registration, self._socket.name, self._resource)

    def _reason_to_stand_by(self, neighbours: Neighbours, is_usurped: bool) -> str | None:
        if neighbours.rivals or is_usurped:
            return _rival_remedy(neighbours.rivals or neighbours.strangers)
        return "a newer gpulet agent serves it" if neighbours.superiors else None

    async def _is_served_by_stranger(self, neighbours: Neighbours) -> bool:
        """Before registering: the kubelet has healthy devices only while a plugin serves them."""
        if neighbours.same_resource or not neighbours.strangers:
            return False
        return bool(await healthy_ids(self._kubelet.pod_resources, self._resource))

    def _is_serving(self) -> bool:
        return self._state is PluginState.REGISTERED and self.status().healthy > 0

    def _wait(self, reason: str, state: PluginState = PluginState.WAITING) -> bool:
        self._state, self._reason = state, reason
        # What passes within the first few retries is part of any kubelet restart.
        if self._retry_seconds > QUIET_WAIT_SECONDS or self.service.is_watched:
            self._notice.report(f"{self._resource}: {state}: {reason}")
        return False

    async def _stop_serving(self) -> None:
        server, self._server = self._server, None
        if server:
            await server.stop(grace=None)
            self._socket.unlink(missing_ok=True)


def _rival_remedy(sockets: set[str]) -> str:
    return (
        f"another device plugin serves these GPUs ({' or '.join(sorted(sockets))}); remove "
        "that plugin from this node and gpulet takes over (GKE: set the node pool label "
        "gke-no-default-nvidia-gpu-device-plugin=true; Bottlerocket: set "
        "settings.kubelet-device-plugins.nvidia.enabled=false)"
    )
