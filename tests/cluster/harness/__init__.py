"""What cluster tests drive: the lab's cluster, its pods, and the agent as a host process."""

from .agent import Agent, fresh_state_dir
from .cluster import Cluster, GpuCounts
from .commands import kubectl, run
from .node import Node, added_nodes
from .pod import Pod
from .runtime import GPULET_RUNTIME, toolkit_config, wrapped_containerd
from .waiting import wait_until

__all__ = [
    "GLIBC_IMAGES",
    "GPULET_RUNTIME",
    "Agent",
    "Cluster",
    "GpuCounts",
    "Node",
    "Pod",
    "added_nodes",
    "fresh_state_dir",
    "kubectl",
    "run",
    "toolkit_config",
    "wait_until",
    "wrapped_containerd",
]

GLIBC_IMAGES = ["debian-12", "debian-sid", "centos-7", "alma-8", "alma-9"]
