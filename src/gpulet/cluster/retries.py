"""Trying again without flooding the API server or the log."""

import logging
import random
import time
from collections.abc import Hashable

from gpulet.cluster.api import ApiError

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 30.0


class Backoff:
    """Pauses that double, and start over after a calm spell."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._calm_at = 0.0

    @property
    def is_at_longest(self) -> bool:
        return self._seconds >= LONGEST_PAUSE_SECONDS

    def reset(self) -> None:
        self._seconds = 0.0

    def next_pause(self) -> float:
        now = time.monotonic()
        if now > self._calm_at:
            self.reset()
        self._seconds = min(self._seconds * 2 or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        self._calm_at = now + self._seconds + 2 * LONGEST_PAUSE_SECONDS
        # So that the nodes of a cluster do not all come back at one moment.
        return self._seconds * random.uniform(0.5, 1)


class Problems:
    """What keeps each job from working. An outage is logged once, however many jobs it stops."""

    def __init__(self) -> None:
        self._by_job: dict[str, tuple[Hashable, str]] = {}

    @property
    def summary(self) -> str | None:
        return "; ".join(dict(self._by_job.values()).values()) or None

    def report(self, job: str, error: ApiError) -> None:
        cause = "outage" if error.is_outage else (job, error.status)
        if cause not in dict(self._by_job.values()):
            log.warning("%s; GPUs are served meanwhile", error)
        self._by_job[job] = (cause, str(error))

    def clear(self, job: str) -> None:
        if self._by_job.pop(job, None) and not self._by_job:
            log.info("no request to the API server is failing any more")
