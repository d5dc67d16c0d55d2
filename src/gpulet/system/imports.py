"""Imports that are on the way to a program's start."""

import gc
import pkgutil
from typing import Any


def load(name: str) -> Any:
    """Imports `module:attribute` with the garbage collector off.

    Modules live as long as the process, so searching them for garbage is only lost time.
    """
    gc.disable()
    try:
        return pkgutil.resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()
