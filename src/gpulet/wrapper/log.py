"""Says things where the engine looks for them: in runc's --log file, in its --log-format."""

import contextlib
import sys
import time
from typing import Literal

import msgspec


class Log:
    def __init__(self, engine_file: str, engine_format: str) -> None:
        self._engine_file = engine_file
        self._engine_format = engine_format
        self.own_file: str | None = None
        """One that outlasts the container, as the engine's does not."""

    def write(self, level: Literal["warning", "error"], message: str) -> None:
        from gpulet.system.logs import printable  # Most starts log nothing.

        message = f"gpulet-runtime: {printable(message)}"
        moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        as_text = f'time="{moment}" level={level} msg={_json(message)}'
        as_json = _json({"level": level, "msg": message, "time": moment})
        _append(self._engine_file, as_json if self._engine_format == "json" else as_text)
        _append(self.own_file, as_text)
        # Standard error becomes the container's, so it gets no warning that has another place.
        if level == "error" or not self._engine_file:
            print(message, file=sys.stderr)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _append(path: str | None, line: str) -> None:
    if path:
        with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:
            file.write(line + "\n")
