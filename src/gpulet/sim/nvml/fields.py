"""NVML's numbered fields, each of which has a return code of its own."""

import time
from typing import Any

from gpulet.hardware.nvml.messages import Return
from gpulet.sim.nvml.usage import UsageCalls
from gpulet.sim.power import millijoules
from gpulet.sim.signals import AMPERE, VOLTA, generation, is_for_servers
from gpulet.sim.state import Load

UNSIGNED_LONG_LONG = 3
MEMORY_TEMPERATURE, ENERGY = 82, 83
NVLINK_TRAFFIC = (138, 139)
NVLINK_PEAK_KIB_PER_SECOND = 20_000 << 10
LINK_ERRORS = (161, 162, 163)
SIGNAL_FIELDS = {
    4: "uncorrected_ecc_errors",
    6: "uncorrected_ecc_errors",
    30: "retired_pages",
    31: "retirement_pending",
    38: "nvlink_errors",
    144: "remap_pending",
    145: "remap_failed",
    230: "recovery_action",
}
# Counters that stay at 0, on a GPU that has the signal beside them.
QUIET_FIELDS = {
    **dict.fromkeys((3, 5), "uncorrected_ecc_errors"),
    29: "retired_pages",
    **dict.fromkeys((45, 52, 59, *LINK_ERRORS), "nvlink_errors"),
    **dict.fromkeys((142, 143), "remap_failed"),
}


class FieldCalls(UsageCalls):
    def nvmlDeviceGetFieldValues(self, handle: Any, _: Any, fields: Any) -> None:
        for field in fields:
            value = self._field(handle, field.fieldId, field.scopeId)
            if value is None:
                field.nvmlReturn = Return.NOT_SUPPORTED
            else:
                field.valueType, field.value.ullVal = UNSIGNED_LONG_LONG, value

    def _field(self, handle: Any, id_: int, scope: int) -> int | None:
        signals = self._signals(handle)
        if (id_, scope) == (LINK_ERRORS[0], 0):
            return signals.nvlink_errors
        if id_ in SIGNAL_FIELDS:
            value: int | None = getattr(signals, SIGNAL_FIELDS[id_])
            return value
        if id_ in QUIET_FIELDS:
            return None if getattr(signals, QUIET_FIELDS[id_]) is None else 0
        gpu = self._gpu(handle)
        if id_ == MEMORY_TEMPERATURE and generation(gpu) >= AMPERE and is_for_servers(gpu):
            return 38 + self._percent(handle) // 3
        if id_ == ENERGY and generation(gpu) >= VOLTA:
            return millijoules(self._state, gpu)
        if id_ in NVLINK_TRAFFIC and signals.nvlinks_up:
            busy_seconds = self._state.loads.get(gpu.uuid, Load()).busy_seconds(time.time())
            return round(busy_seconds * NVLINK_PEAK_KIB_PER_SECOND)
        return None
