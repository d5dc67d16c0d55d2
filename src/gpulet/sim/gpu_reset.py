"""What the simulated `nvidia-smi --gpu-reset` runs: `python -m … ROOT UUID`."""

import fcntl
import sys
from pathlib import Path

from gpulet.sim.node import SimulatedNode
from gpulet.sim.processes import running
from gpulet.sim.state import CLIENTS_FILE, Fault

GPU_IS_LOST, FAILED = 15, 255


def main(root: Path, uuid: str) -> int:
    node = SimulatedNode(root.parent)
    state = node.state()
    if state.faults.get(uuid) is Fault.LOST:
        print(f"Unable to determine the device handle for {uuid}: GPU is lost. Reboot the system")
        return GPU_IS_LOST
    if running(state, uuid) or has_clients(root):
        print(f"The following GPUs could not be reset:\n  {uuid}: In use by another client")
        return FAILED
    node.reset_gpu(uuid)
    print(f"{uuid} was successfully reset.\nAll done.")
    return 0


def has_clients(root: Path) -> bool:
    with (root / CLIENTS_FILE).open("a") as clients:
        try:
            fcntl.flock(clients, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2]))
