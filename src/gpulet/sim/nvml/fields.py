"""NVML's numbered fields, each of which has a return code of its own."""

from typing import Any

from gpulet.hardware.nvml.messages import Return
from gpulet.model.health import Signals
from gpulet.sim.nvml.calls import Calls

UNSIGNED_LONG_LONG = 3
LINK_ERRORS = (161, 162, 163)
SIGNAL_FIELDS = {
    4: "uncorrected_ecc_errors",
    30: "retired_pages",
    31: "retirement_pending",
    144: "remap_pending",
    145: "remap_failed",
    230: "recovery_action",
}


class FieldCalls(Calls):
    def nvmlDeviceGetFieldValues(self, handle: Any, _: Any, fields: Any) -> None:
        signals = self._signals(handle)
        for field in fields:
            value = _value(field.fieldId, field.scopeId, signals)
            if value is None:
                field.nvmlReturn = Return.NOT_SUPPORTED
            else:
                field.valueType, field.value.ullVal = UNSIGNED_LONG_LONG, value


def _value(id_: int, scope: int, signals: Signals) -> int | None:
    if id_ in LINK_ERRORS:
        is_first = (id_, scope) == (LINK_ERRORS[0], 0)
        return signals.nvlink_errors and signals.nvlink_errors * is_first
    return getattr(signals, SIGNAL_FIELDS[id_]) if id_ in SIGNAL_FIELDS else None
