"""A library that answers NVML's C calls as the recorded H100 did."""

import ctypes
import functools
import json
import os
import re
import time
from pathlib import Path

FOLDER = Path(__file__).parent
RECORDING = json.loads((FOLDER / "nvml.json").read_text())
CALLS = RECORDING["calls"]
FIELDS = {int(key.split()[0]): answer for key, answer in RECORDING["fields"].items()}
# The starts and the size, by profile ID.
PLACEMENTS = {
    19: ((0, 1, 2, 3, 4, 5, 6), 1),
    20: ((0, 1, 2, 3, 4, 5, 6), 1),
    15: ((0, 2, 4, 6), 2),
    14: ((0, 2, 4), 2),
    9: ((0, 4), 4),
    5: ((0,), 4),
    0: ((0,), 8),
}
# What a kernel raised by writing through a null pointer.
EVENT = {
    "eventType": 8,
    "eventData": 31,
    "gpuInstanceId": 2**32 - 1,
    "computeInstanceId": 2**32 - 1,
}
NOT_SUPPORTED, TIMEOUT, UNSIGNED_LONG_LONG, HANDLE = 3, 10, 3, b"\x01"


def nvidia_smi():
    """The report's values by their headings, as in `FB Memory Usage/Total`."""
    values, headings = {}, []
    for line in (FOLDER / "nvidia-smi-q.txt").read_text().splitlines():
        name, _, value = line.strip().partition(" : ")
        headings[max(0, (len(line) - len(line.lstrip())) // 4 - 1) :] = [name.strip()]
        values["/".join(headings)] = value
    return values


class RecordedNvml:
    """In the folder $H100_REPLAY, it takes a file `xid` as the cue for the event, and it lists in
    `unrecorded` the calls that it had to refuse for want of a recorded answer."""

    def __init__(self, _):
        self._folder = Path(os.environ["H100_REPLAY"])

    def __getattr__(self, symbol):
        function = getattr(Calls, symbol, None) or functools.partial(Calls.replay, symbol=symbol)
        return lambda *arguments: function(self._folder, *arguments) or 0


def _fill(target, value):
    if isinstance(target, ctypes.Structure):
        names = [name for name, _ in target._fields_ if name != "version"]
        if not isinstance(value, dict):
            value = dict(zip(names, value if isinstance(value, list) else [value], strict=True))
        for name in value.keys() & names:
            setattr(target, name, _as_c(value[name]))
    else:
        target.value = _as_c(value)


def _as_c(value):
    return value.encode() if isinstance(value, str) else value


class Calls:
    """`replay` serves each call that has no function of its own here."""

    def replay(folder, *arguments, symbol):
        texts = [each for each in arguments if isinstance(each, ctypes.Array)]
        outputs = texts or [each._obj for each in arguments if hasattr(each, "_obj")]
        numbers = [getattr(each, "value", each) for each in arguments]
        inputs = ", ".join(str(each) for each in numbers if isinstance(each, int))
        name = re.sub(r"_v2$", "", symbol) if symbol not in CALLS else symbol
        if symbol == "nvmlDeviceGetMemoryInfo_v2":
            inputs = str(outputs[0].version)
        key = f"{name}({inputs})" if inputs and not texts else name
        if (answer := CALLS.get(key)) is None:
            with (folder / "unrecorded").open("a") as unrecorded:
                print(key, file=unrecorded)
            return NOT_SUPPORTED
        if "error" in answer:
            return answer["error"]
        values = answer["value"] if len(outputs) > 1 else [answer["value"]]
        for output, value in zip(outputs, values, strict=True):
            _fill(output, value)
        return 0

    def nvmlInitWithFlags(*_):
        pass

    def nvmlDeviceGetHandleByIndex_v2(_, index, handle):
        assert index.value == 0
        ctypes.memmove(handle, HANDLE, 1)

    def nvmlDeviceGetFieldValues(_, handle, count, fields):
        for field in fields._obj:
            answer = FIELDS[field.fieldId]
            field.nvmlReturn = answer.get("error", 0)
            field.valueType, field.value.ullVal = UNSIGNED_LONG_LONG, answer.get("value", 0)

    def nvmlDeviceGetComputeRunningProcesses_v3(_, handle, count, processes):
        count._obj.value = len(CALLS["nvmlDeviceGetComputeRunningProcesses_v3"]["value"])

    nvmlDeviceGetGraphicsRunningProcesses_v3 = nvmlDeviceGetComputeRunningProcesses_v3
    nvmlDeviceGetMPSComputeRunningProcesses_v3 = nvmlDeviceGetComputeRunningProcesses_v3

    def nvmlDeviceGetGpuInstancePossiblePlacements_v2(_, handle, profile_id, places, count):
        starts, size = PLACEMENTS[getattr(profile_id, "value", profile_id)]
        count._obj.value = len(starts)
        for place, start in zip(places, starts, strict=False):
            place.start, place.size = start, size

    def nvmlEventSetCreate(_, event_set):
        ctypes.memmove(event_set, HANDLE, 1)

    def nvmlDeviceRegisterEvents(_, handle, types, event_set):
        if types.value & ~CALLS["nvmlDeviceGetSupportedEventTypes"]["value"]:
            return NOT_SUPPORTED
        Calls.registered = types.value
        return 0

    def nvmlEventSetWait_v2(folder, event_set, event, milliseconds):
        time.sleep(0.02)
        if not ((folder / "xid").exists() and Calls.registered & EVENT["eventType"]):
            return TIMEOUT
        (folder / "xid").unlink()
        ctypes.memmove(event, HANDLE, 1)
        _fill(event._obj, EVENT)
        return 0

    registered = 0
