"""NVML's calls about the system and whole GPUs."""

import fcntl
from typing import Any

from gpulet.hardware.nvml.identity import ADDRESSING_MODES, ARCHITECTURES, BRANDS
from gpulet.hardware.nvml.messages import Return
from gpulet.sim import identity
from gpulet.sim.nvml.calls import Calls, Handle, Refusal, number, supported
from gpulet.sim.nvml.constants import NvlinkDeviceType
from gpulet.sim.profile import GpuProfile
from gpulet.sim.state import CLIENTS_FILE


def _fill_pci(pci: Any, address: str | None) -> None:
    pci.domain, pci.bus, pci.device = (int(n, 16) for n in supported(address)[:-2].split(":"))


def _number_of(name: str | None, names: dict[int, str]) -> int:
    return supported(next((key for key in names if names[key] == name), None))


class GpuCalls(Calls):
    def _nvlink_peer(self, handle: Any, link: Any) -> GpuProfile | None:
        """The GPU at the other end, or `None` for a switch."""
        gpu = self._gpu(handle)
        counts = zip(self._state.profile.gpus, gpu.nvlinks, strict=False)
        peers = [None] * gpu.nvswitch_links + [peer for peer, n in counts for _ in range(n)]
        if number(link) >= len(peers):
            raise Refusal(Return.NOT_SUPPORTED)
        return peers[number(link)]

    def nvmlInitWithFlags(self, *_: Any) -> None:
        self._check_module()
        self._clients = (self._root / CLIENTS_FILE).open("a")
        fcntl.flock(self._clients, fcntl.LOCK_SH)

    def nvmlShutdown(self) -> None:
        self._clients.close()

    def nvmlSystemGetDriverVersion(self, text: Any, _: Any) -> None:
        text.value = self.driver.version.encode()

    def nvmlSystemGetCudaDriverVersion(self, version: Any) -> None:
        version.value = supported(self.driver.cuda_number or None)

    def nvmlDeviceGetCount_v2(self, count: Any) -> None:
        count.value = len(self._check_module().profile.gpus)

    def nvmlDeviceGetHandleByIndex_v2(self, index: Any, handle: Any) -> None:
        self._gpu_at(number(index))
        Handle(number(index)).store(handle)

    def nvmlDeviceGetName(self, handle: Any, text: Any, _: Any) -> None:
        text.value = supported(self._gpu(handle).model).encode()

    def nvmlDeviceGetMinorNumber(self, handle: Any, minor: Any) -> None:
        minor.value = supported(self._gpu(handle).minor)

    def nvmlDeviceGetCudaComputeCapability(self, handle: Any, major: Any, minor: Any) -> None:
        major.value, minor.value = supported(self._gpu(handle).compute_capability)

    def nvmlDeviceGetPciInfo_v3(self, handle: Any, pci: Any) -> None:
        gpu = self._gpu(handle)
        _fill_pci(pci, gpu.pci_address)
        pci.pciDeviceId, pci.pciSubSystemId = identity.pci_device_id(gpu), gpu.pci_subsystem_id or 0

    def nvmlDeviceGetBrand(self, handle: Any, brand: Any) -> None:
        brand.value = _number_of(identity.brand(self._gpu(handle)), BRANDS)

    def nvmlDeviceGetArchitecture(self, handle: Any, architecture: Any) -> None:
        architecture.value = _number_of(identity.architecture(self._gpu(handle)), ARCHITECTURES)

    def nvmlDeviceGetAddressingMode(self, handle: Any, mode: Any) -> None:
        mode.value = _number_of(self._gpu(handle).addressing_mode, ADDRESSING_MODES)

    def nvmlDeviceGetTopologyCommonAncestor(self, handle: Any, other: Any, level: Any) -> None:
        gpu, peer = self._gpu(handle), self._gpu(other)
        levels = dict(zip((each.uuid for each in self._state.profile.gpus), gpu.pcie, strict=False))
        level.value = supported(levels.get(peer.uuid)).nvml_level

    def nvmlDeviceGetNvLinkRemoteDeviceType(self, handle: Any, link: Any, kind: Any) -> None:
        peer = self._nvlink_peer(handle, link)
        kind.value = NvlinkDeviceType.GPU if peer else NvlinkDeviceType.SWITCH

    def nvmlDeviceGetNvLinkRemotePciInfo_v2(self, handle: Any, link: Any, pci: Any) -> None:
        peer = self._nvlink_peer(handle, link)
        _fill_pci(pci, peer.pci_address if peer else "ffffffff:ff:ff.0")
