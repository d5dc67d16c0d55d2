"""DCGM's field names: the default set, other spellings, and those that gpulet does not read."""

from gpulet.model.usage import READABLE_FIELDS

DEV, PROF = "DCGM_FI_DEV_", "DCGM_FI_PROF_"
LAST_XID = DEV + "XID_ERRORS"
DRIVER_VERSION = "DCGM_FI_DRIVER_VERSION"
FIELDS = frozenset({*READABLE_FIELDS, LAST_XID, DRIVER_VERSION})

DEFAULTS = [
    (DEV + "SM_CLOCK", "gauge", "Clock of the multiprocessors, in MHz."),
    (DEV + "MEM_CLOCK", "gauge", "Clock of the memory, in MHz."),
    (DEV + "MEMORY_TEMP", "gauge", "Temperature of the memory, in degrees Celsius."),
    (DEV + "GPU_TEMP", "gauge", "Temperature of the GPU, in degrees Celsius."),
    (DEV + "POWER_USAGE", "gauge", "Power drawn, in watts."),
    (DEV + "TOTAL_ENERGY_CONSUMPTION", "counter", "Energy used since the driver loaded, in mJ."),
    (DEV + "PCIE_REPLAY_COUNTER", "counter", "PCIe packets that had to be sent again."),
    (DEV + "GPU_UTIL", "gauge", "Percent of the time that a kernel ran."),
    (DEV + "MEM_COPY_UTIL", "gauge", "Percent of the time that memory was read or written."),
    (DEV + "ENC_UTIL", "gauge", "Percent of the video encoder in use."),
    (DEV + "DEC_UTIL", "gauge", "Percent of the video decoder in use."),
    (LAST_XID, "gauge", "The code of the latest XID."),
    (DEV + "FB_FREE", "gauge", "Free memory, in MiB."),
    (DEV + "FB_USED", "gauge", "Used memory, in MiB."),
    (DEV + "FB_RESERVED", "gauge", "Memory that the driver keeps for itself, in MiB."),
    (DEV + "NVLINK_BANDWIDTH_TOTAL", "counter", "Traffic on all NVLinks in MB/s: a rate already."),
    (DEV + "VGPU_LICENSE_STATUS", "gauge", "1 if the vGPU is licensed."),
    (DEV + "UNCORRECTABLE_REMAPPED_ROWS", "counter", "Rows replaced after uncorrectable errors."),
    (DEV + "CORRECTABLE_REMAPPED_ROWS", "counter", "Rows replaced after correctable errors."),
    (DEV + "ROW_REMAP_FAILURE", "gauge", "1 if a row could not be replaced."),
    (DRIVER_VERSION, "label", "The driver's version."),
    (PROF + "GR_ENGINE_ACTIVE", "gauge", "Share of the time that the GPU worked, 0 to 1."),
    (PROF + "PIPE_TENSOR_ACTIVE", "gauge", "Share of cycles that tensor cores worked, 0 to 1."),
    (PROF + "DRAM_ACTIVE", "gauge", "Share of the memory's bandwidth in use, 0 to 1."),
    (PROF + "PCIE_TX_BYTES", "gauge", "Bytes a second sent over PCIe."),
    (PROF + "PCIE_RX_BYTES", "gauge", "Bytes a second received over PCIe."),
]

# The names of DCGM 4.6, and those of dcgm-exporter 1 that are more than the field in lower case.
_SPELLINGS = {
    DRIVER_VERSION: "DCGM_FI_SYSTEM_DRIVER_VERSION",
    LAST_XID: DEV + "XID_ERROR",
    DEV + "MEM_CLOCK": "dcgm_memory_clock",
    DEV + "MEMORY_TEMP": DEV + "MEMORY_TEMP_CELSIUS",
    DEV + "GPU_TEMP": DEV + "GPU_TEMP_CELSIUS",
    DEV + "POWER_USAGE": DEV + "BOARD_POWER_WATTS",
    DEV + "POWER_MGMT_LIMIT": DEV + "BOARD_POWER_LIMIT_REQUESTED_WATTS",
    DEV + "PSTATE": DEV + "GPU_PSTATE",
    DEV + "PCIE_REPLAY_COUNTER": DEV + "PCIE_REPLAY_TOTAL",
    DEV + "GPU_UTIL": DEV + "GPU_UTIL_RATIO dcgm_gpu_utilization",
    DEV + "MEM_COPY_UTIL": "dcgm_mem_copy_utilization",
    DEV + "ENC_UTIL": "dcgm_enc_utilization",
    DEV + "DEC_UTIL": "dcgm_dec_utilization",
    DEV + "ECC_SBE_VOL_TOTAL": "dcgm_ecc_sbe_volatile_total",
    DEV + "ECC_DBE_VOL_TOTAL": "dcgm_ecc_dbe_volatile_total",
    DEV + "ECC_SBE_AGG_TOTAL": "dcgm_ecc_sbe_aggregate_total",
    DEV + "ECC_DBE_AGG_TOTAL": "dcgm_ecc_dbe_aggregate_total",
    DEV + "RETIRED_SBE": DEV + "PAGE_RETIRED_SBE_TOTAL dcgm_retired_pages_sbe",
    DEV + "RETIRED_DBE": DEV + "PAGE_RETIRED_DBE_TOTAL dcgm_retired_pages_dbe",
    DEV + "RETIRED_PENDING": DEV + "PAGE_RETIRED_PENDING dcgm_retired_pages_pending",
    DEV + "UNCORRECTABLE_REMAPPED_ROWS": DEV + "ROW_REMAP_UNCORRECTABLE_TOTAL",
    DEV + "CORRECTABLE_REMAPPED_ROWS": DEV + "ROW_REMAP_CORRECTABLE_TOTAL",
    DEV + "ROW_REMAP_FAILURE": DEV + "ROW_REMAP_FAILED",
    DEV + "NVLINK_BANDWIDTH_TOTAL": DEV + "NVLINK_THROUGHPUT_TOTAL",
    DEV + "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": (
        DEV + "NVLINK_CRC_FLIT_ERROR_TOTAL dcgm_nvlink_flit_crc_error_count_total"
    ),
    DEV + "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL": (
        DEV + "NVLINK_CRC_DATA_ERROR_TOTAL dcgm_nvlink_data_crc_error_count_total"
    ),
    DEV + "NVLINK_REPLAY_ERROR_COUNT_TOTAL": DEV + "NVLINK_REPLAY_ERROR_TOTAL",
    DEV + "NVLINK_RECOVERY_ERROR_COUNT_TOTAL": DEV + "NVLINK_RECOVERY_ERROR_TOTAL",
    PROF + "GR_ENGINE_ACTIVE": PROF + "GR_ENGINE_UTIL_RATIO",
    PROF + "SM_ACTIVE": PROF + "SM_UTIL_RATIO",
    PROF + "SM_OCCUPANCY": PROF + "SM_OCCUPANCY_RATIO",
    PROF + "PIPE_TENSOR_ACTIVE": PROF + "TENSOR_UTIL_RATIO",
    PROF + "DRAM_ACTIVE": PROF + "DRAM_UTIL_RATIO",
    PROF + "PIPE_FP64_ACTIVE": PROF + "FP64_UTIL_RATIO",
    PROF + "PIPE_FP32_ACTIVE": PROF + "FP32_UTIL_RATIO",
    PROF + "PIPE_FP16_ACTIVE": PROF + "FP16_UTIL_RATIO",
}
FIELD_BY_NAME = {
    name: field
    for field in sorted(FIELDS)
    for name in (field, field.replace(DEV, "DCGM_").lower(), *_SPELLINGS.get(field, "").split())
}

# DCGM has hundreds more. A file that works with it must not stop the agent, but a typo should.
_OTHER_FAMILIES = "EXP_ FI_PROF_ FI_SYSTEM_ FI_CUDA_ FI_IMEX_ FI_NVML_ FI_PROCESS_ FI_GPU_TOPOLOGY_"
_OTHER_DEVICE_FAMILIES = """
    ACCOUNTING_ APP_ AUTOBOOST BANK BAR1_ BOARD_ BRAND C2C_ CC_ CLOCKS_ COMPUTE_ CONNECTX_ COUNT
    CPU_ CUDA_ DIAG_ ECC_ ENC_STATS ENFORCED_ FABRIC_ FAN_SPEED_ FB_USED_ FBC_ GET_ GPM_ GPU_BRAND
    GPU_COMPUTE_ GPU_ENERGY_ GPU_MAX_ GPU_MINOR_ GPU_NAME GPU_NVLINK_ GPU_PERSISTENCE_ GPU_RECOVERY_
    GPU_TEMP_ GPU_UUID GPU_VIRTUAL_ INFOROM_ MAX_ MEM_AFFINITY_ MEM_MAX_ MEMORY_ MIG_ MINOR_ MODULE_
    NAME NVLINK_ NVML_ NVSWITCH_ OEM_ P2P_ PCI_ PCIE_ PERSISTENCE_ PLATFORM_ POWER_INFOROM_
    POWER_MGMT_LIMIT_ POWER_USAGE_ PWR_ REQUESTED_ SERIAL SHUTDOWN_ SLOWDOWN_ SM_APP_ SM_CLOCK_
    SM_MAX_ SRAM_ SUPPORTED_ SYSIO_ THRESHOLD_ TOTAL_APP_ TOTAL_BASE_ UUID VALID_ VBIOS_ VGPU_
    SXID_ PROCESS_ VIDEO_ VIRTUAL_
"""
UNREAD_PREFIXES = (
    *(f"DCGM_{family}" for family in _OTHER_FAMILIES.split()),
    *(DEV + family for family in _OTHER_DEVICE_FAMILIES.split()),
    "dcgm_pcie_",
)
