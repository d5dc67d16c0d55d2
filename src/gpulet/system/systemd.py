"""Tells systemd that a `Type=notify` service has started."""

import contextlib
import os
import socket


def is_awaited() -> bool:
    return "NOTIFY_SOCKET" in os.environ


def notify_ready() -> None:
    address = os.environ.pop("NOTIFY_SOCKET")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
        sender.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
