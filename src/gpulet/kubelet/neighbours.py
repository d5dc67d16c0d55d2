"""The other device plugins in the kubelet's socket folder, and which of them want our resource."""

import contextlib
import fnmatch
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from gpulet.system.files import list_if_present
from gpulet.system.sockets import is_listening

AGENT_SOCKET = re.compile(r"gpulet-[0-9a-f]{8}-[0-9a-f]+\.sock")
GPU_PLUGIN_SOCKETS = ("nvidia.sock", "nvidiaGPU*.sock")  # NVIDIA's early releases, and GKE


def socket_name(resource: str, started_at: float) -> str:
    """Short, since socket paths are; unique to an agent; and sorted by when the agent started."""
    return f"{_prefix(resource)}{int(started_at * 1000):011x}.sock"


@dataclass(frozen=True)
class Neighbours:
    """The names of sockets."""

    agents: frozenset[str]
    """Other gpulet agents that serve the resource."""
    rivals: frozenset[str]
    """Plugins that are known by their socket's name to serve it."""
    strangers: frozenset[str]
    """Other vendors' plugins, which may serve anything."""
    dead: frozenset[str]
    """Nothing listens on these, or not yet."""

    @property
    def contenders(self) -> frozenset[str]:
        return self.agents | self.rivals


def look_around(kubelet_socket: Path, own_name: str, resource: str) -> Neighbours:
    """Also clears away the sockets that earlier agents left when they were killed."""
    patterns = [f"nvidia-{resource.rpartition('/')[2]}.sock"]
    patterns += GPU_PLUGIN_SOCKETS if resource == "nvidia.com/gpu" else ()
    agents, rivals, strangers, dead = (set[str]() for _ in range(4))
    for name in set(list_if_present(kubelet_socket.parent)) - {kubelet_socket.name, own_name}:
        path = kubelet_socket.with_name(name)
        is_agent = AGENT_SOCKET.fullmatch(name)
        if not path.is_socket() or (is_agent and not name.startswith(_prefix(resource))):
            continue
        # Only connect: calling a plugin could take an event that was meant for the kubelet.
        if is_listening(path):
            is_rival = any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
            (agents if is_agent else rivals if is_rival else strangers).add(name)
        elif is_agent and name < own_name:
            with contextlib.suppress(OSError):
                path.unlink()
        else:
            dead.add(name)
    return Neighbours(*map(frozenset, (agents, rivals, strangers, dead)))


def _prefix(resource: str) -> str:
    return f"gpulet-{zlib.crc32(resource.encode()):08x}-"
