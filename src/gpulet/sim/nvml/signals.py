"""NVML's calls about a GPU's health."""

import ctypes
from typing import Any

from gpulet.hardware.nvml.messages import Return
from gpulet.sim.nvml.calls import Calls, Refusal, number, supported


class SignalCalls(Calls):
    def nvmlDeviceGetSramEccErrorStatus(self, handle: Any, status: Any) -> None:
        status.bThresholdExceeded = supported(self._signals(handle).sram_threshold_exceeded)

    def nvmlDeviceGetRepairStatus(self, handle: Any, status: Any) -> None:
        status.bChannelRepairPending = supported(self._signals(handle).repair_pending)

    def nvmlDeviceGetUnrepairableMemoryFlag_v1(self, handle: Any, status: Any) -> None:
        flag = ctypes.c_uint.from_buffer(status)  # The whole of the struct, in nvml.h.
        flag.value = supported(self._signals(handle).unrepairable_memory)

    def nvmlDeviceGetCurrentClocksEventReasons(self, handle: Any, reasons: Any) -> None:
        reasons.value = supported(self._signals(handle).clock_event_reasons)

    def nvmlDeviceGetNvLinkState(self, handle: Any, link: Any, active: Any) -> None:
        gpu, up = self._gpu(handle), supported(self._signals(handle).nvlinks_up)
        if number(link) >= max(gpu.nvswitch_links + sum(gpu.nvlinks), up, 1):
            raise Refusal(Return.NOT_SUPPORTED)
        active.value = number(link) < up

    def nvmlDeviceGetGpuFabricInfoV(self, handle: Any, fabric: Any) -> None:
        signals = self._signals(handle)
        fabric.state, fabric.status = supported(signals.fabric_state), signals.fabric_status or 0
        if clique := self._gpu(handle).clique:
            cluster, clique_id = clique.split(".")
            fabric.clusterUuid[:] = bytes.fromhex(cluster.replace("-", ""))
            fabric.cliqueId = int(clique_id)
