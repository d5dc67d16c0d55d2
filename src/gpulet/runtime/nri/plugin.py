"""One connection to the runtime, from registration until either side hangs up."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from google.protobuf.message import DecodeError

from gpulet.model.cluster import PodName
from gpulet.model.container import Adjustment, Container
from gpulet.runtime.nri import api_pb2 as api
from gpulet.runtime.nri.messages import read_container, render, set_twice
from gpulet.runtime.nri.wire import (
    REQUEST,
    RESPONSE,
    TO_PLUGIN,
    TO_RUNTIME,
    Frame,
    ProtocolError,
    Wire,
)

log = logging.getLogger(__name__)

NAME = "gpulet"
# Plugins run in this order. A late one also sees the requests that earlier ones add.
INDEX = "95"
CREATE_CONTAINER_EVENT = 1 << 3
# The runtime takes plugins one at a time, and may spend 5 s on another.
HANDSHAKE_SECONDS = 15


class Disconnected(Exception):
    """The message says why."""


class Creation(NamedTuple):
    """Only `container` is the tenant's word. The rest is the kubelet's."""

    pod: PodName
    pod_uid: str
    handler: str
    name: str
    container: Container
    overridden: set[str]
    """The variables whose value cannot be the image's."""


class Owner(Protocol):
    def on_pod(self, uid: str, pod: PodName) -> None: ...
    def adjust(self, creation: Creation) -> Adjustment: ...
    def device_number(self, host_path: str) -> int | None: ...


async def serve(socket: str, owner: Owner, on_connected: Callable[[str], None]) -> None:
    """Ends only by raising `Disconnected`, or by being cancelled."""
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS) as handshake:
            wire = Wire(*await asyncio.open_unix_connection(socket))

            def on_synchronized(runtime: str) -> None:
                handshake.reschedule(None)
                on_connected(runtime)

            try:
                await _Session(wire, owner, on_synchronized).run()
            finally:
                wire.close()
    except TimeoutError:
        raise Disconnected("the runtime did not answer the registration") from None
    except EOFError:
        raise Disconnected("the runtime hung up") from None
    except (OSError, ProtocolError, DecodeError) as error:
        raise Disconnected(getattr(error, "strerror", None) or str(error)) from error


class _Session:
    def __init__(self, wire: Wire, owner: Owner, on_synchronized: Callable[[str], None]) -> None:
        self._wire, self._owner, self._on_synchronized = wire, owner, on_synchronized
        self._runtime = ""

    async def run(self) -> None:
        plugin = api.RegisterPluginRequest(plugin_name=NAME, plugin_idx=INDEX)
        request = api.Request(
            service=f"{api.DESCRIPTOR.package}.Runtime",
            method="RegisterPlugin",
            payload=plugin.SerializeToString(),
        )
        await self._wire.send(Frame(TO_RUNTIME, 1, REQUEST, request.SerializeToString()))
        while True:
            frame = await self._wire.receive()
            if frame.kind == REQUEST:
                response = api.Response(payload=self._answer(api.Request.FromString(frame.body)))
                body = response.SerializeToString()
                await self._wire.send(Frame(TO_PLUGIN, frame.stream, RESPONSE, body))
            elif (status := api.Response.FromString(frame.body).status).code:
                raise ProtocolError(f"the runtime refused the plugin ({status.message})")

    def _answer(self, request: api.Request) -> bytes:
        """Never an error, which would fail the container. Empty is a valid answer to any call."""
        calls = {
            "Configure": self._configure,
            "Synchronize": self._synchronize,
            "CreateContainer": self._create_container,
        }
        try:
            return calls[request.method](request.payload) if request.method in calls else b""
        except Exception:
            log.exception("NRI: %s failed, so nothing is adjusted", request.method)
            return b""

    def _configure(self, payload: bytes) -> bytes:
        request = api.ConfigureRequest.FromString(payload)
        self._runtime = f"{request.runtime_name} {request.runtime_version}"
        return api.ConfigureResponse(events=CREATE_CONTAINER_EVENT).SerializeToString()

    def _synchronize(self, payload: bytes) -> bytes:
        request = api.SynchronizeRequest.FromString(payload)
        for pod in request.pods:
            self._owner.on_pod(pod.uid, PodName(pod.namespace, pod.name))
        if not request.more:
            self._on_synchronized(self._runtime)
        return api.SynchronizeResponse(more=request.more).SerializeToString()

    def _create_container(self, payload: bytes) -> bytes:
        request = api.CreateContainerRequest.FromString(payload)
        pod, container = request.pod, request.container
        name = PodName(pod.namespace, pod.name)
        self._owner.on_pod(pod.uid, name)
        spec, overridden = read_container(container), set_twice(container)
        adjustment = self._owner.adjust(
            Creation(name, pod.uid, pod.runtime_handler, container.name, spec, overridden)
        )
        return render(adjustment, container, self._owner.device_number).SerializeToString()
