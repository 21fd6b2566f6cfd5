"""The figures of a run as they are saved, and how they stand against their targets."""

import statistics
from pathlib import Path
from typing import Self

from pydantic import BaseModel

THROUGHPUT = "tokens_per_second"
# For these, a target is a ceiling.
LOWER_IS_BETTER = {
    "ready_seconds",
    "resident_gb",
    "pause_share",
    "adapter_cache_share",
    "second_turn_share",
    "load_seconds",
    "peak_added_mb",
    "left_mb",
    "peak_extra_gb",
    "flood_slowdown",
    "push_seconds",
    "kl",
}


class Target(BaseModel, frozen=True):
    """A bound on an entry: on its own figure, or on its ratio to the best of `over`."""

    bound: float
    over: tuple[str, ...] = ()
    metric: str = THROUGHPUT
    of: str | None = None  # the entry's name; by default the case's first

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.metric in LOWER_IS_BETTER else value >= self.bound


class Series(BaseModel):
    """One server's rounds. Series with one name are candidate settings of one peer."""

    name: str
    flags: str
    workload: str
    samples: list[dict[str, float]] = []
    note: str | None = None  # why it was skipped, or how it failed

    def values(self, metric: str) -> list[float]:
        return [] if self.note else [s[metric] for s in self.samples if metric in s]

    def median(self, metric: str) -> float:
        return statistics.median(self.values(metric))


class CaseResult(BaseModel):
    """What one case measured, and the targets that it is judged by."""

    model: str
    targets: list[Target]
    series: list[Series]

    def best(self, names: tuple[str, ...], metric: str) -> Series | None:
        """The series with the best median among those with one of these names."""
        measured = [s for s in self.series if s.name in names and s.values(metric)]
        pick = min if metric in LOWER_IS_BETTER else max
        return pick(measured, key=lambda series: series.median(metric), default=None)

    def measured_value(self, target: Target) -> float | None:
        """The figure or ratio that the target bounds, or None if it was not measured."""
        ours = self.best((target.of or self.series[0].name,), target.metric)
        other = self.best(target.over, target.metric)
        if ours is None or (target.over and other is None):
            return None
        return ours.median(target.metric) / (other.median(target.metric) if other else 1)


class Results(BaseModel):
    """The contents of the results file: the machine, and each case by name."""

    machine: str = ""
    cases: dict[str, CaseResult] = {}

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())

    def save(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")
