"""What the agent answers over HTTP."""

from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import msgspec

from gpulet.agent import http
from gpulet.agent.control import GpuCommand, control_socket
from gpulet.agent.exporter import Exporter
from gpulet.agent.health_keeper import HealthKeeper
from gpulet.agent.snapshot import Snapshot
from gpulet.errors import GpuletError, InputError
from gpulet.model.status import Status
from gpulet.system.logs import printable


class Endpoints:
    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        status: Callable[[], Status],
        exporter: Exporter,
        health: HealthKeeper,
    ) -> None:
        self._snapshot, self._status = snapshot, status
        self._exporter, self._health = exporter, health
        self._address = http.parse_address(snapshot().settings.http_address)

    async def serve_public(self) -> None:
        """Read-only."""
        await http.serve_tcp(
            *self._address, {"GET /healthz": self._live, "GET /readyz": self._ready}
        )

    async def serve_control(self) -> None:
        path = control_socket(Path(self._snapshot().settings.state_dir).absolute())
        await http.serve_unix(path, {"GET /status": self._full_status, "POST /gpu": self._command})

    async def _live(self, _: bytes) -> http.Response:
        return http.Response(b"ok\n")

    async def _ready(self, _: bytes) -> http.Response:
        status = self._status()
        code = HTTPStatus.OK if status.ready else HTTPStatus.SERVICE_UNAVAILABLE
        return http.Response(f"{printable(status.summary)}\n".encode(), code)

    async def _full_status(self, _: bytes) -> http.Response:
        await self._exporter.freshen()
        return http.Response(msgspec.json.encode(self._status()), content_type="application/json")

    async def _command(self, body: bytes) -> http.Response:
        try:
            command = msgspec.json.decode(body, type=GpuCommand)
            return http.Response((await self._health.command(command.action, command.gpu)).encode())
        except (InputError, msgspec.DecodeError) as error:
            return http.Response(str(error).encode(), HTTPStatus.BAD_REQUEST)
        except GpuletError as error:
            return http.Response(str(error).encode(), HTTPStatus.CONFLICT)
