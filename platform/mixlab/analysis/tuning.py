"""Defines what tuning tried and chose for each arm, as `Results.tuning` has it."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel

from mixlab.analysis.design import as_number

EDGE = 0.1
"""A value in this share of a range, at either end, is at its edge."""

Role = Literal["trial", "winner"]
"""A trial is a run of a tuning candidate. A winner is a run of the candidate that was chosen."""


class TunedRange(BaseModel):
    """The values that one setting could take: its `choices`, or any from `low` to `high`."""

    choices: list[Any] | None = None
    low: float | None = None
    high: float | None = None
    log: bool = False
    """Whether the values were drawn on a log scale, or are choices that are spaced like that."""

    def is_at_edge(self, value: object, tried: Sequence[object]) -> bool:
        """Return whether a value is near an end of the range, or nothing was tried beyond it."""
        others = {n for each in self.choices or tried if (n := as_number(each)) is not None}
        if (number := as_number(value)) is None:
            return False
        if len(others) > 1 and number in (min(others), max(others)):
            return True
        if self.low is None or self.high is None:
            return False
        low, at, high = (math.log(n) if self.log else n for n in (self.low, number, self.high))
        return not EDGE < (at - low) / (high - low) < 1 - EDGE


class Criterion(BaseModel):
    """What one arm's trials may try and how they are scored. It is recorded with the first."""

    metric: str
    higher_is_better: bool
    weights: dict[str, float]
    """The weight of each of a trial's metrics in its score."""
    ranges: dict[str, TunedRange]

    def score(self, metrics: Mapping[str, float]) -> float | None:
        """Return a run's score, or None if it lacks a finite one."""
        values = [metrics.get(name, math.nan) for name in self.weights]
        return fmean(values, [*self.weights.values()]) if all(map(math.isfinite, values)) else None


class Trial(BaseModel):
    """One candidate, with all the runs that it was given."""

    values: dict[str, Any]
    """Its tuned settings, by path."""
    score: float | None
    """Its validation score at `fraction`, averaged over the tuning seeds. It is None unless its
    `status` is `finished`."""
    tokens: int
    """The training tokens of all its runs, at every length. A run that diverged counts in full."""
    status: Literal["finished", "diverged", "failed", "unfinished"] = "finished"
    fraction: float = 1.0
    """The share of the arm's tokens that its longest runs trained on. It is below 1 if halving
    stopped it, and only scores of equal fractions can be compared."""
    runs: list[str] = []
    """The ids of its runs, which are in `Results.trial_runs`."""


class Tuning(BaseModel):
    """The search or the grid of one arm."""

    arm: str
    """The arm's name, without any tuned values."""
    chosen: dict[str, Any] | None
    """The winner's settings, by path. It is None until the winners of all arms have run, and if
    every candidate diverged."""
    trials: list[Trial]
    """The candidates, in the order in which they were proposed."""
    metric: str = "bpb"
    """What a trial's score measures. `bpb` weights each source as the arm trains on it."""
    higher_is_better: bool = False
    ranges: dict[str, TunedRange] = {}
    edges: list[str] = []
    """The paths of the chosen values that are at the edge of their range."""
    arm_name: str | None = None
    """The `arm_name` of the winner's runs, by which the effects and the findings call it."""
    runs: list[str] = []
    """The ids of the winner's runs, which are in `Results.runs`."""

    @property
    def ranking(self) -> list[Trial]:
        """The trials from best to worst: longer ones first, and last those that have no score."""
        sign = -1 if self.higher_is_better else 1
        return sorted(
            self.trials, key=lambda t: (t.score is None, -t.fraction, sign * (t.score or 0))
        )
