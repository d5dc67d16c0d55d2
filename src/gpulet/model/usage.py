"""How busy the GPUs are."""

from gpulet.model.base import Value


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
