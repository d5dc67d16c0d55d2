"""The other device plugins in the kubelet's socket folder, and which of them want our resource."""

import contextlib
import fnmatch
import re
import socket
import stat
import zlib
from dataclasses import dataclass
from pathlib import Path

from gpulet.system.files import list_if_present

AGENT_SOCKET = re.compile(r"gpulet-[0-9a-f]{8}-[0-9a-f]+\.sock")
GPU_PLUGIN_SOCKETS = ("nvidia.sock", "nvidiaGPU*.sock")  # NVIDIA's early releases, and GKE


def socket_name(resource: str, started_at: float) -> str:
    """Short, since socket paths are; unique to an agent; and sorted by when the agent started."""
    return f"{_prefix(resource)}{int(started_at * 1000):011x}.sock"


@dataclass(frozen=True)
class Neighbours:
    """The names of live sockets."""

    agents: frozenset[str]
    """Other gpulet agents that serve the resource."""
    rivals: frozenset[str]
    """Plugins that are known by their socket's name to serve it."""
    strangers: frozenset[str]
    """Other vendors' plugins, which may serve anything."""

    @property
    def contenders(self) -> frozenset[str]:
        return self.agents | self.rivals


def look_around(kubelet_socket: Path, own_name: str, resource: str) -> Neighbours:
    """Also clears away the sockets that killed agents left."""
    patterns = [f"nvidia-{resource.rpartition('/')[2]}.sock"]
    patterns += GPU_PLUGIN_SOCKETS if resource == "nvidia.com/gpu" else ()
    agents: set[str] = set()
    rivals: set[str] = set()
    strangers: set[str] = set()
    for name in set(list_if_present(kubelet_socket.parent)) - {kubelet_socket.name, own_name}:
        path = kubelet_socket.with_name(name)
        if AGENT_SOCKET.fullmatch(name):
            if not name.startswith(_prefix(resource)):
                continue
            if _is_live(path):
                agents.add(name)
            else:
                with contextlib.suppress(OSError):
                    path.unlink()
        elif _is_live(path):
            is_rival = any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
            (rivals if is_rival else strangers).add(name)
    return Neighbours(frozenset(agents), frozenset(rivals), frozenset(strangers))


def _prefix(resource: str) -> str:
    return f"gpulet-{zlib.crc32(resource.encode()):08x}-"


def _is_live(path: Path) -> bool:
    """Only connects. Calling a plugin could take an event that was meant for the kubelet."""
    try:
        if not stat.S_ISSOCK(path.stat().st_mode):
            return False
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(str(path))
    except BlockingIOError:
        return True
    except OSError:
        return False
    return True
