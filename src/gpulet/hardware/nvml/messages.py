"""What the agent and its NVML worker say to each other: one JSON value a line."""

import enum

from gpulet.model.base import Value
from gpulet.model.hardware import Gpu, PcieLevel, XidEvent
from gpulet.model.health import Signals
from gpulet.model.usage import Usage

NO_INSTANCE = 0xFFFFFFFF


class Return(enum.IntEnum):
    """The NVML return codes that gpulet tells apart."""

    SUCCESS = 0
    UNINITIALIZED = 1
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    INSUFFICIENT_SIZE = 7
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    VERSION_MISMATCH = 18
    UNKNOWN = 999


class Open(Value, frozen=True, tag=True):
    loader: str
    libraries: tuple[str, ...]


class Opened(Value, frozen=True, tag=True):
    driver_version: str | None
    cuda_version: tuple[int, int] | None
    gpu_count: int


class Describe(Value, frozen=True, tag=True):
    index: int
    thorough: bool


class Wiring(Value, frozen=True):
    pcie: dict[str, PcieLevel]
    """By UUID, for the GPUs that this worker described earlier."""
    nvlinks: dict[str, int]
    """Direct links, by the PCI address at their other end."""
    nvswitch_links: int


class Described(Value, frozen=True, tag=True):
    gpu: Gpu
    wiring: Wiring
    signals: Signals


class Measure(Value, frozen=True, tag=True):
    uuids: tuple[str, ...]
    fields: tuple[str, ...]
    seconds: float
    """A GPU that takes longer is left out."""


class Measured(Value, frozen=True, tag=True):
    usage: dict[str, Usage]


class Failed(Value, frozen=True, tag=True):
    code: int
    text: str


class Ping(Value, frozen=True, tag=True):
    """It is its own reply."""


class RecoveryActionChanged(Value, frozen=True, tag=True):
    pass


Request = Open | Describe | Measure | Ping
Reply = Opened | Described | Measured | Ping | Failed
News = XidEvent | RecoveryActionChanged
Report = Reply | News
