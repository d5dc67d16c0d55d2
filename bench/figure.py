"""A measured figure beside its target."""

import statistics
from dataclasses import dataclass

SAMPLES_FOR_P99 = 100


@dataclass(frozen=True)
class Figure:
    name: str
    samples: list[float]
    unit: str
    target: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def is_met(self) -> bool:
        return self.target is None or self.median <= self.target

    def row(self) -> list[str | None]:
        enough = len(self.samples) >= SAMPLES_FOR_P99
        p99 = statistics.quantiles(self.samples, n=100)[-1] if enough else None
        amounts = [
            None if x is None else f"{x:.3g} {self.unit}" for x in (self.median, p99, self.target)
        ]
        return [self.name, *amounts, "" if self.is_met else "MISSED"]
