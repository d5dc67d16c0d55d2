"""How each node's eight simulated H100s are divided, and the agent's config that says so."""

from dataclasses import dataclass

from gpulet.sim.catalogue import load_profile

PROFILE = "h100x8"
UUIDS = [gpu.uuid for gpu in load_profile(PROFILE).gpus]
MIG_GPUS, SHARED_GPUS, WHOLE_GPUS, DRA_GPUS = [0], [1], [2, 3, 4, 5], [6, 7]
MIG_DEVICES = ["3g.40gb", *["1g.10gb"] * 3]

WHOLE = "nvidia.com/gpu"
MIG = "nvidia.com/mig-1g.10gb"
TIME_SLICED = "nvidia.com/gpu.shared"
MPS = "nvidia.com/gpu.mps"

# One config cannot have both ways of sharing, so the nodes' labels choose between two files.
CONFIG_LABEL = "nvidia.com/device-plugin.config"
FILE_OF_NODE = {"lab-2": "time-slicing", "lab-3": "mps", "lab-4": "time-slicing"}


@dataclass(frozen=True)
class Config:
    """The settings that config edits change. No value takes a resource from the soak's pods."""

    revision: int = 0
    replicas: int = 4
    id_strategy: str = "uuid"
    list_strategy: str = "native"
    allocation_policy: str = "distributed"

    @property
    def unused_resource(self):
        """The name of the MIG device that no pod asks for. It shows which config a node has."""
        return f"nvidia.com/unused-{self.revision % 2}"

    def resources(self, node_name):
        shared = MPS if FILE_OF_NODE[node_name] == "mps" else TIME_SLICED
        return {WHOLE, MIG, shared, self.unused_resource}

    def files(self):
        plugin = {
            "deviceIDStrategy": self.id_strategy,
            "deviceListStrategy": self.list_strategy,
            "sharedDevicesAllocationPolicy": self.allocation_policy,
        }
        common = {
            "version": "v1",
            "flags": {"migStrategy": "mixed", "plugin": plugin},
            "resources": {"mig": [{"pattern": MIG_DEVICES[0], "name": self.unused_resource}]},
            "dra": {"devices": DRA_GPUS},
        }
        return {
            "time-slicing": common | _sharing("timeSlicing", TIME_SLICED, self.replicas),
            "mps": common | _sharing("mps", MPS, 4),
        }


def _sharing(strategy, resource, replicas):
    entry = {"name": WHOLE, "rename": resource, "devices": SHARED_GPUS, "replicas": replicas}
    return {"sharing": {strategy: {"resources": [entry]}}}
