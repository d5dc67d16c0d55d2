"""Small JSON files in the state folder. Each carries a format version."""

from pathlib import Path
from typing import TypeVar

import msgspec

from gpulet.model.base import BAD_JSON
from gpulet.system.files import write_file

T = TypeVar("T")


class DamagedRecord(Exception):
    pass


def read_record(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except (OSError, *BAD_JSON) as error:
        raise DamagedRecord(f"{path} cannot be read: {error}") from error


def write_record(path: Path, record: object) -> None:
    write_file(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")
