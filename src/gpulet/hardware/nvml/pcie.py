"""How far apart the GPUs are on the PCIe bus."""

import contextlib
import threading
from collections.abc import Collection

import pynvml

from gpulet.hardware.nvml.device import Device
from gpulet.model.hardware import PcieLevel

PCIE_LEVELS = {level.nvml_level: level for level in PcieLevel}


class PcieLevels:
    """Each pair is asked about once, by whichever of the two came later."""

    def __init__(self) -> None:
        self._joining = threading.Lock()
        self._devices: dict[int, Device] = {}
        self._unasked: dict[int, set[int]] = {}
        self._levels: dict[int, dict[str, PcieLevel]] = {}

    def read(self, index: int, device: Device, shunned: Collection[int]) -> dict[str, PcieLevel]:
        """By the peer's UUID. A shunned peer would hang the question, so its turn comes later."""
        with self._joining:
            if index not in self._devices:
                self._unasked[index], self._levels[index] = set(self._devices), {}
                self._devices[index] = device
        for other in self._unasked[index].difference(shunned):
            peer = self._devices[other]
            with contextlib.suppress(pynvml.NVMLError):  # It may be the peer that is lost.
                level = pynvml.nvmlDeviceGetTopologyCommonAncestor(device.handle, peer.handle)
                if level in PCIE_LEVELS:
                    self._levels[index][peer.uuid] = PCIE_LEVELS[level]
            self._unasked[index].remove(other)
        return dict(self._levels[index])
