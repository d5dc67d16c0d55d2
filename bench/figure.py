"""A measured figure beside its target, and beside what a peer made of the same work."""

import statistics
from dataclasses import dataclass, field

SAMPLES_FOR_P99 = 100


@dataclass(frozen=True)
class Figure:
    name: str
    samples: list[float]
    unit: str
    target: float | None = None
    peer_samples: list[float] = field(default_factory=list)
    more_is_better: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def p99(self) -> float | None:
        if len(self.samples) < SAMPLES_FOR_P99:
            return None
        return statistics.quantiles(self.samples, n=100, method="inclusive")[-1]

    @property
    def peer_median(self) -> float | None:
        return statistics.median(self.peer_samples) if self.peer_samples else None

    @property
    def ratio(self) -> float | None:
        """Above 1 where gpulet does better than the peer."""
        ours, theirs = self.median, self.peer_median
        if not (ours and theirs):
            return None
        return ours / theirs if self.more_is_better else theirs / ours

    @property
    def is_met(self) -> bool:
        if self.target is None:
            return True
        return self.median >= self.target if self.more_is_better else self.median <= self.target

    def record(self) -> dict[str, object]:
        keys = ("name", "unit", "median", "p99", "target", "is_met", "peer_median", "ratio")
        return {key: getattr(self, key) for key in keys} | {"samples": len(self.samples)}

    def cells(self) -> dict[str, str | None]:
        amounts = {"median": self.median, "p99": self.p99, "target": self.target}
        amounts["peer"] = self.peer_median
        return {
            "measure": self.name,
            **{key: _amount(amount, self.unit) for key, amount in amounts.items()},
            "ratio": _amount(self.ratio, "x"),
            "": "" if self.is_met else "MISSED",
        }


def _amount(amount: float | None, unit: str) -> str | None:
    if amount is None:
        return None
    return f"{amount:,.0f} {unit}" if abs(amount) >= 100 else f"{amount:.3g} {unit}"
