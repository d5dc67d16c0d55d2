"""One socket on which the kubelet reaches a device plugin. Each registration has its own."""

import asyncio
import enum
from collections.abc import Callable
from pathlib import Path

import grpc

from gpulet.kubelet import rpc
from gpulet.kubelet.api import device_plugin_pb2 as api
from gpulet.kubelet.service import PluginService

CLOSE_SECONDS = 2
NO_DEVICES = api.ListAndWatchResponse()


class StreamMode(enum.Enum):
    """What ListAndWatch sends. The kubelet believes whichever stream of a resource sent last."""

    LIST = enum.auto()
    EMPTY = enum.auto()
    MUTED = enum.auto()


class Endpoint:
    """`on_stream_change` is called when the kubelet opens or ends a ListAndWatch stream."""

    def __init__(
        self, socket: Path, service: PluginService, on_stream_change: Callable[[], None]
    ) -> None:
        self.socket = socket
        self.was_watched = False
        self._service, self._on_stream_change = service, on_stream_change
        self._server: grpc.aio.Server | None = None
        self._streams: set[asyncio.Event] = set()
        self._mode = StreamMode.LIST
        self._is_closing = False

    @property
    def is_watched(self) -> bool:
        return bool(self._streams)

    async def open(self) -> None:
        """Raises `OSError` if the socket cannot be created."""
        handlers = {**self._service.handlers(), rpc.LIST_AND_WATCH: self._list_and_watch}
        self._server = await rpc.serve(self.socket, handlers)

    def end_streams(self) -> None:
        self._is_closing = True
        self.send()

    async def close(self) -> None:
        """Ends the streams, and lets an Allocate that is under way finish."""
        self.end_streams()
        if self._server:
            await self._server.stop(CLOSE_SECONDS)
            self.socket.unlink(missing_ok=True)

    def set_mode(self, mode: StreamMode) -> None:
        self._mode = mode
        self.send()

    def send(self) -> None:
        """Has each stream send the listing, unless it has sent that one already."""
        for stream in self._streams:
            stream.set()

    async def _list_and_watch(self, _: api.Empty, context: rpc.Context) -> None:
        self._streams.add(update := asyncio.Event())
        self.was_watched = True
        self._on_stream_change()
        sent = None
        try:
            while not self._is_closing:
                listing = self._service.listing if self._mode is StreamMode.LIST else NO_DEVICES
                # Each message makes the kubelet rewrite its checkpoint, so none is sent unasked.
                if self._mode is not StreamMode.MUTED and (listing, self._service.repeats) != sent:
                    sent = (listing, self._service.repeats)
                    await context.write(listing)
                await update.wait()
                update.clear()
        finally:
            self._streams.remove(update)
            self._on_stream_change()
