"""Warnings about the node's setup, which every poll would otherwise repeat."""

import functools
import logging

log = logging.getLogger(__name__)


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)
