"""NVML's calls about how busy a GPU is. The figures follow its load, between an H100's extremes."""

import time
from typing import Any

from gpulet.hardware.mig_names import MIB
from gpulet.hardware.nvml.messages import NO_INSTANCE, Return
from gpulet.sim.nvml.calls import Handle, Refusal, number, supported
from gpulet.sim.nvml.constants import Clock, ValueType
from gpulet.sim.nvml.mig import MigCalls
from gpulet.sim.power import milliwatts, power_limit
from gpulet.sim.processes import running
from gpulet.sim.signals import is_for_servers
from gpulet.sim.state import Load, SimulatedProcess

RESERVED_SHARE = 170
DRIVER_WITH_RESERVED = 510
DRIVER_WITH_INSTANCE_PROCESSES = 460


def _fill(count: Any, array: Any, rows: list[dict[str, int]]) -> None:
    """NVML's way with lists: a first call without room learns how much is needed."""
    room, count.value = (0 if array is None else count.value), len(rows)
    if len(rows) > room:
        raise Refusal(Return.INSUFFICIENT_SIZE)
    for slot, row in zip(array or (), rows, strict=False):
        for name, value in row.items():
            setattr(slot, name, value)


class UsageCalls(MigCalls):
    def _processes(self, handle: Any) -> list[SimulatedProcess]:
        uuid, instance = self._gpu(handle).uuid, Handle.of(handle).gpu_instance
        return [p for p in running(self._state, uuid) if instance in (None, p.gpu_instance_id)]

    def _percent(self, handle: Any) -> int:
        shares = sum(process.sm_percent for process in self._processes(handle))
        load = self._state.loads.get(self._gpu(handle).uuid, Load())
        return min(100, max(load.percent, shares))

    def _percent_of_whole(self, handle: Any) -> int:
        uuid = self._gpu(handle).uuid
        mig = self._state.mig.get(uuid)
        return supported(None if mig and mig.instances is not None else self._percent(handle))

    def _memory(self, handle: Any) -> tuple[int, int, int]:
        """Total, reserved and used."""
        if Handle.of(handle).gpu_instance is None:
            total = supported(self._gpu(handle).memory_bytes)
            reserved = round(total / MIB / RESERVED_SHARE) * MIB
        else:
            mig, instance = self._instance(handle)
            total, reserved = mig.profile(instance.profile).memory_mib * MIB, 0
        used = sum(process.memory_bytes for process in self._processes(handle))
        return total, reserved, min(used, total - reserved)

    def nvmlDeviceGetMemoryInfo(self, handle: Any, memory: Any) -> None:
        total, reserved, used = self._memory(handle)
        memory.total, memory.used, memory.free = total, reserved + used, total - reserved - used

    def nvmlDeviceGetMemoryInfo_v2(self, handle: Any, memory: Any) -> None:
        self._since_driver(DRIVER_WITH_RESERVED)
        total, reserved, used = memory.total, memory.reserved, memory.used = self._memory(handle)
        memory.free = total - reserved - used

    def nvmlDeviceGetUtilizationRates(self, handle: Any, rates: Any) -> None:
        rates.gpu = self._percent_of_whole(handle)
        rates.memory = rates.gpu // 2

    def nvmlDeviceGetEncoderUtilization(self, handle: Any, percent: Any, _: Any) -> None:
        self._percent_of_whole(handle)
        percent.value = 0

    nvmlDeviceGetDecoderUtilization = nvmlDeviceGetEncoderUtilization

    def nvmlDeviceGetSamples(
        self, handle: Any, _: Any, __: Any, kind: Any, count: Any, samples: Any
    ) -> None:
        percent = self._percent_of_whole(handle)
        kind.value, count.value = ValueType.UNSIGNED_INT, 1
        if samples is not None:
            samples[0].timeStamp, samples[0].sampleValue.uiVal = time.time_ns() // 1000, percent

    def nvmlDeviceGetClockInfo(self, handle: Any, clock: Any, megahertz: Any) -> None:
        processor = 1980 if self._percent(handle) else 345
        megahertz.value = 2619 if number(clock) == Clock.MEM else processor

    def nvmlDeviceGetTemperature(self, handle: Any, _: Any, degrees: Any) -> None:
        degrees.value = 34 + self._percent(handle) * 2 // 5

    def nvmlDeviceGetPowerUsage(self, handle: Any, power: Any) -> None:
        power.value = milliwatts(self._gpu(handle), self._percent(handle))

    def nvmlDeviceGetPowerManagementLimit(self, handle: Any, limit: Any) -> None:
        limit.value = power_limit(self._gpu(handle))

    def nvmlDeviceGetPerformanceState(self, handle: Any, level: Any) -> None:
        level.value = 0 if self._percent(handle) or is_for_servers(self._gpu(handle)) else 8

    def nvmlDeviceGetFanSpeed(self, handle: Any, percent: Any) -> None:
        has_fan = "GeForce" in (self._gpu(handle).model or "")
        percent.value = supported(30 + self._percent(handle) // 2 if has_fan else None)

    def nvmlDeviceGetPcieThroughput(self, handle: Any, _: Any, kib_per_second: Any) -> None:
        kib_per_second.value = 400 + self._percent(handle) * 10_000

    def nvmlDeviceGetPcieReplayCounter(self, handle: Any, count: Any) -> None:
        self._gpu(handle)
        count.value = 0

    def nvmlDeviceGetViolationStatus(self, handle: Any, _: Any, status: Any) -> None:
        self._gpu(handle)
        status.referenceTime, status.violationTime = time.time_ns() // 1000, 0

    def nvmlDeviceGetGridLicensableFeatures_v4(self, handle: Any, answer: Any) -> None:
        self._gpu(handle)
        if self._state.profile.vgpu_host:
            answer.isGridLicenseSupported = answer.licensableFeaturesCount = 1
            answer.gridLicensableFeatures[0].featureState = 1

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle: Any, count: Any, array: Any) -> None:
        self._since_driver(DRIVER_WITH_INSTANCE_PROCESSES)
        rows = []
        for each in self._processes(handle):
            id_ = NO_INSTANCE if each.gpu_instance_id is None else each.gpu_instance_id
            rows.append({"pid": each.pid, "usedGpuMemory": each.memory_bytes, "gpuInstanceId": id_})
        _fill(count, array, rows)

    def nvmlDeviceGetProcessUtilization(self, handle: Any, array: Any, count: Any, _: Any) -> None:
        self._percent_of_whole(handle)
        busy = [process for process in self._processes(handle) if process.sm_percent]
        if not busy:
            raise Refusal(Return.NOT_FOUND)
        _fill(count, array, [{"pid": each.pid, "smUtil": each.sm_percent} for each in busy])
