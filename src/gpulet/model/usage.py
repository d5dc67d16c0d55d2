"""How busy the GPUs are."""

from gpulet.model.base import Value

_DEVICE_FIELDS = """
    SM_CLOCK MEM_CLOCK MEMORY_TEMP GPU_TEMP POWER_USAGE POWER_MGMT_LIMIT TOTAL_ENERGY_CONSUMPTION
    PCIE_REPLAY_COUNTER GPU_UTIL MEM_COPY_UTIL ENC_UTIL DEC_UTIL FB_FREE FB_USED FB_RESERVED
    FB_TOTAL NVLINK_BANDWIDTH_TOTAL VGPU_LICENSE_STATUS CORRECTABLE_REMAPPED_ROWS
    UNCORRECTABLE_REMAPPED_ROWS ROW_REMAP_PENDING ROW_REMAP_FAILURE ECC_SBE_VOL_TOTAL
    ECC_DBE_VOL_TOTAL ECC_SBE_AGG_TOTAL ECC_DBE_AGG_TOTAL RETIRED_SBE RETIRED_DBE RETIRED_PENDING
    POWER_VIOLATION THERMAL_VIOLATION SYNC_BOOST_VIOLATION BOARD_LIMIT_VIOLATION
    LOW_UTIL_VIOLATION RELIABILITY_VIOLATION NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL
    NVLINK_CRC_DATA_ERROR_COUNT_TOTAL NVLINK_REPLAY_ERROR_COUNT_TOTAL
    NVLINK_RECOVERY_ERROR_COUNT_TOTAL CLOCK_THROTTLE_REASONS CLOCKS_EVENT_REASONS FAN_SPEED PSTATE
"""
_PROFILING_FIELDS = """
    GR_ENGINE_ACTIVE SM_ACTIVE SM_OCCUPANCY PIPE_TENSOR_ACTIVE DRAM_ACTIVE PIPE_FP64_ACTIVE
    PIPE_FP32_ACTIVE PIPE_FP16_ACTIVE PCIE_TX_BYTES PCIE_RX_BYTES NVLINK_TX_BYTES NVLINK_RX_BYTES
"""
READABLE_FIELDS = (
    *(f"DCGM_FI_DEV_{name}" for name in _DEVICE_FIELDS.split()),
    *(f"DCGM_FI_PROF_{name}" for name in _PROFILING_FIELDS.split()),
    "GPULET_DUTY_CYCLE",  # GKE's: the mean utilisation of the last 10 s, in percent.
)


class Process(Value, frozen=True):
    pid: int
    memory_bytes: int | None = None
    sm_percent: float | None = None
    gpu_instance_id: int | None = None
    pod_uid: str | None = None
    """From its cgroup. `None` for a process of the host, or one that the agent cannot see."""
    container_id: str | None = None


class Usage(Value, frozen=True):
    """One GPU's readings, under DCGM's field names and in its units. A missing one is left out."""

    taken_at: float
    """On the monotonic clock."""
    readings: dict[str, float] = {}
    instance_readings: dict[int, dict[str, float]] = {}
    """What each MIG GPU instance has of its own, by its ID."""
    processes: tuple[Process, ...] | None = None
