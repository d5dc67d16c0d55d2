"""How commands reach a running agent."""

import http.client
import socket
from pathlib import Path

import msgspec

from gpulet.errors import GpuletError
from gpulet.model.status import Status

DEADLINE_SECONDS = 10


def control_socket(state_dir: Path) -> Path:
    return state_dir / "agent.sock"


def fetch_status(state_dir: Path) -> Status:
    path = control_socket(state_dir)
    connection = http.client.HTTPConnection("gpulet")
    try:
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(DEADLINE_SECONDS)
            connection.sock.connect(str(path))
            connection.request("GET", "/status")
            response = connection.getresponse()
            body = response.read()
    except PermissionError as error:
        raise GpuletError(f"{path} is for the agent's user only; run this as root") from error
    except (OSError, http.client.HTTPException) as error:
        raise GpuletError(
            f"no agent answers at {path}; start `gpulet agent`, "
            "or set GPULET_STATE_DIR to its state folder"
        ) from error
    if response.status != http.HTTPStatus.OK:
        raise GpuletError(body.decode(errors="replace").strip())
    return msgspec.json.decode(body, type=Status)
