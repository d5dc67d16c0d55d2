"""NVML's numbered fields, each of which has a return code of its own."""

import time
from typing import Any

from gpulet.hardware.nvml.messages import Return
from gpulet.sim.nvml.constants import Field, ValueType
from gpulet.sim.nvml.usage import UsageCalls
from gpulet.sim.power import millijoules
from gpulet.sim.signals import AMPERE, VOLTA, generation, is_for_servers
from gpulet.sim.state import Load

NVLINK_TRAFFIC = (Field.NVLINK_THROUGHPUT_DATA_TX, Field.NVLINK_THROUGHPUT_DATA_RX)
NVLINK_PEAK_KIB_PER_SECOND = 20_000 << 10
SIGNAL_FIELDS: dict[int, str] = {
    Field.ECC_DBE_VOL_TOTAL: "uncorrected_ecc_errors",
    Field.ECC_DBE_AGG_TOTAL: "uncorrected_ecc_errors",
    Field.RETIRED_DBE: "retired_pages",
    Field.RETIRED_PENDING: "retirement_pending",
    Field.NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL: "nvlink_errors",
    Field.REMAPPED_PENDING: "remap_pending",
    Field.REMAPPED_FAILURE: "remap_failed",
    Field.GET_GPU_RECOVERY_ACTION: "recovery_action",
}
# Counters that stay at 0, on a GPU that has the signal beside them.
QUIET_FIELDS: dict[int, str] = {
    Field.ECC_SBE_VOL_TOTAL: "uncorrected_ecc_errors",
    Field.ECC_SBE_AGG_TOTAL: "uncorrected_ecc_errors",
    Field.RETIRED_SBE: "retired_pages",
    Field.NVLINK_CRC_DATA_ERROR_COUNT_TOTAL: "nvlink_errors",
    Field.NVLINK_REPLAY_ERROR_COUNT_TOTAL: "nvlink_errors",
    Field.NVLINK_RECOVERY_ERROR_COUNT_TOTAL: "nvlink_errors",
    Field.NVLINK_ERROR_DL_REPLAY: "nvlink_errors",
    Field.NVLINK_ERROR_DL_RECOVERY: "nvlink_errors",
    Field.NVLINK_ERROR_DL_CRC: "nvlink_errors",
    Field.REMAPPED_COR: "remap_failed",
    Field.REMAPPED_UNC: "remap_failed",
}


class FieldCalls(UsageCalls):
    def nvmlDeviceGetFieldValues(self, handle: Any, _: Any, fields: Any) -> None:
        for field in fields:
            value = self._field(handle, field.fieldId, field.scopeId)
            if value is None:
                field.nvmlReturn = Return.NOT_SUPPORTED
            else:
                field.valueType, field.value.ullVal = ValueType.UNSIGNED_LONG_LONG, value

    def _field(self, handle: Any, id_: int, scope: int) -> int | None:
        signals = self._signals(handle)
        if (id_, scope) == (Field.NVLINK_ERROR_DL_REPLAY, 0):
            return signals.nvlink_errors
        if id_ in SIGNAL_FIELDS:
            value: int | None = getattr(signals, SIGNAL_FIELDS[id_])
            return value
        if id_ in QUIET_FIELDS:
            return None if getattr(signals, QUIET_FIELDS[id_]) is None else 0
        gpu = self._gpu(handle)
        if id_ == Field.MEMORY_TEMP and generation(gpu) >= AMPERE and is_for_servers(gpu):
            return 38 + self._percent(handle) // 3
        if id_ == Field.TOTAL_ENERGY_CONSUMPTION and generation(gpu) >= VOLTA:
            return millijoules(self._state, gpu)
        if id_ in NVLINK_TRAFFIC and signals.nvlinks_up:
            busy_seconds = self._state.loads.get(gpu.uuid, Load()).busy_seconds(time.time())
            return round(busy_seconds * NVLINK_PEAK_KIB_PER_SECOND)
        return None
