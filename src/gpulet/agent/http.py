"""The agent's HTTP endpoints: read-only on TCP, and a root-only socket for commands."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from gpulet.errors import InputError
from gpulet.system.files import replacing
from gpulet.system.logs import Notice
from gpulet.system.sockets import is_listening

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 32
MAX_BODY_BYTES = 4096
CLIENT_DEADLINE_SECONDS = 10
LOOP_DEADLINE_SECONDS = 5
RETRY_SECONDS = 1


@dataclass(frozen=True)
class Response:
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; charset=utf-8"


Routes = Mapping[str, Callable[[bytes], Awaitable[Response]]]
"""By method and path. Each is given the request's body."""


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (":" in address and port.isdecimal() and int(port) < 1 << 16):
        raise InputError(
            f"--http-address (GPULET_HTTP_ADDRESS): {address!r} is not HOST:PORT; "
            "write it as :9400 or 127.0.0.1:9400"
        )
    return host.strip("[]"), int(port)


async def serve_tcp(host: str, port: int, routes: Routes) -> None:
    """Waits for a port that is taken, as by an agent on its way out: GPUs do not depend on it."""
    notice = Notice(log)
    both_families = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both_families or ":" in host else socket.AF_INET
    while True:
        try:
            listener = socket.create_server(
                (host, port), family=family, dualstack_ipv6=both_families
            )
        except OSError as error:
            notice.report(f"cannot listen on {host}:{port}: {error.strerror}; trying again")
            await asyncio.sleep(RETRY_SECONDS)
        else:
            with listener, _accepting(listener, routes):
                await asyncio.Future()


async def serve_unix(path: Path, routes: Routes) -> None:
    """Takes the path over from an older agent, and takes it back if a newer one leaves."""
    while True:
        with socket.socket(socket.AF_UNIX) as listener:
            with replacing(path) as temporary:
                listener.bind(str(temporary))
                temporary.chmod(0o600)
                listener.listen()
                inode = temporary.stat().st_ino
            try:
                with _accepting(listener, routes):
                    while is_listening(path):
                        await asyncio.sleep(RETRY_SECONDS * 5)
            finally:
                with contextlib.suppress(OSError):
                    if path.stat().st_ino == inode:
                        path.unlink()


@contextlib.contextmanager
def _accepting(listener: socket.socket, routes: Routes) -> Iterator[None]:
    """A thread talks to each client. Routes run on the event loop, so a stuck loop shows."""
    loop = asyncio.get_running_loop()
    slots = threading.Semaphore(MAX_CONNECTIONS)

    async def call(route: str, body: bytes) -> Response:
        if route not in routes:
            return Response(f"try {', '.join(routes)}\n".encode(), HTTPStatus.NOT_FOUND)
        return await routes[route](body)

    class Handler(BaseHTTPRequestHandler):
        timeout = CLIENT_DEADLINE_SECONDS

        def do_GET(self) -> None:
            self.answer(b"")

        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")[:9]
            self.answer(
                self.rfile.read(min(int(length), MAX_BODY_BYTES)) if length.isdecimal() else b""
            )

        def answer(self, body: bytes) -> None:
            route = f"{self.command} {self.path.partition('?')[0]}"
            answer = asyncio.run_coroutine_threadsafe(call(route, body), loop)
            try:
                response = answer.result(LOOP_DEADLINE_SECONDS)
            except TimeoutError:
                response = Response(b"the agent is stuck\n", HTTPStatus.SERVICE_UNAVAILABLE)
            self.send_response_only(response.status)
            self.send_header("Content-Type", response.content_type)
            self.send_header("Content-Length", str(len(response.body)))
            self.end_headers()
            self.wfile.write(response.body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    def converse(connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                Handler(connection, ("", 0), None)  # type: ignore[arg-type]  # It needs no server.
        finally:
            slots.release()

    def accept() -> None:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            if slots.acquire(blocking=False):
                threading.Thread(target=converse, args=[connection], daemon=True).start()
            else:
                connection.close()

    listener.setblocking(False)
    loop.add_reader(listener, accept)
    try:
        yield
    finally:
        loop.remove_reader(listener)
