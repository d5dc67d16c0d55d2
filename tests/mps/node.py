import contextlib
import socket
from pathlib import Path

from gpulet.hardware.mps import Control, gpu_problems
from gpulet.model.mps import MpsDaemon, MpsGpu, MpsPlan
from gpulet.sim.mps import mps_programs
from gpulet.sim.node import write_tree
from gpulet.store.mps_plan import write_plan
from tests.support import booted

GPU = "nvidia.com/gpu"


class MpsNode:
    """A simulated node, seen as the agent and a CUDA client would see it."""

    def __init__(self, folder):
        self.state_dir = folder / "state"
        self.root = folder / "mps"
        self.simulated = booted(self.state_dir, "t4x4")
        write_tree(self.simulated.root, mps_programs())
        self.uuids = [gpu.uuid for gpu in self.simulated.state().profile.gpus]
        self.program = str(self.simulated.root / "usr/bin/nvidia-cuda-mps-control")

    def daemon(self, *gpus, resource=GPU, memory=None, threads=None):
        return MpsDaemon(resource, tuple(MpsGpu(self.uuids[n], memory) for n in gpus), threads)

    def plan(self, *daemons):
        write_plan(self.state_dir, MpsPlan(1, str(self.root), daemons))

    def pipe_dir(self, resource=GPU):
        return self.root / resource / "pipe"

    def ask(self, command, resource=GPU):
        return Control(self.program, str(self.pipe_dir(resource))).ask(command)

    async def problem(self, wanted):
        problems = await gpu_problems(self.program, str(self.pipe_dir(wanted.resource)), wanted)
        return next(filter(None, problems.values()), None)

    async def serves(self, wanted):
        return await self.problem(wanted) is None

    def modes(self):
        files = (self.simulated.root / f"state/compute-mode-{uuid}" for uuid in self.uuids)
        return [file.read_text().strip() if file.exists() else None for file in files]

    def pid(self, resource=GPU):
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(self.pipe_dir(resource) / "control")):
                return None
            return probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)

    @contextlib.contextmanager
    def client(self, resource=GPU):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(self.pipe_dir(resource) / "control"))
            client.sendall(b"client")
            assert client.recv(100) == b"connected\n"
            yield


def environment_of(pid):
    entries = Path(f"/proc/{pid}/environ").read_text().split("\0")
    return dict(entry.split("=", 1) for entry in entries if entry)
