"""What cluster tests drive: the lab's cluster, its pods, and the agent as a host process."""

from .agent import Agent, fresh_state_dir
from .cluster import Cluster, GpuCounts
from .commands import kubectl, run
from .pod import Pod
from .waiting import wait_until

__all__ = [
    "GLIBC_IMAGES",
    "Agent",
    "Cluster",
    "GpuCounts",
    "Pod",
    "fresh_state_dir",
    "kubectl",
    "run",
    "wait_until",
]

GLIBC_IMAGES = ["debian-12", "debian-sid", "centos-7", "alma-8", "alma-9"]
