"""A weighted sum of arms' scores, taken within each seed and then tested across seeds.

An effect, a slope and an interaction differ only in their weights. Intervals are Student's t at
95% and unadjusted. Verdicts are Holm-corrected within a metric, so an interval that misses zero
can still come with `cannot tell`. So can one from seeds that tie, or that survived where others
did not.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

ALPHA = 0.05
ROUNDING = 1e-12

Seed = int | str
Verdict = Literal["higher", "lower", "cannot tell"]

DIVERGED = "a run diverged"
FAILED = "a run failed"
UNFINISHED = "a run has not ended"
BLANK = "many runs have no score"
TIED = "the seeds tie"
MISFIT = "a straight line does not fit"
CORRECTED = "too weak once corrected for several comparisons"
MISSING_REASONS = (DIVERGED, FAILED, UNFINISHED, BLANK)
"""Why a score may be missing, such that the seeds which have one are no fair sample."""


class Score(NamedTuple):
    value: float
    basis: object = None
    """What it was measured on. Scores are compared only if this is equal."""
    auto_precision: str | None = None
    """What `train.precision: auto` turned out to be. Two that differ are not compared."""
    origin: str | None = None
    """The step that measured it. Seeds that change nothing share one, and count once."""
    error: float | None = None
    """Its standard error, had other items been drawn."""
    chance: float | None = None
    step: float | None = None
    """For a share of items: what one item adds to it."""
    lost: str | None = None
    """For a value of NaN: one of MISSING_REASONS."""


Scores = Mapping[str, Mapping[Any, Mapping[str, Score]]]
"""By arm, then seed, then metric. A run that gave nothing is there with no metrics."""


class Estimate(BaseModel):
    metric: str
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "cannot tell"
    withheld_because: str | None = None
    """With `cannot tell`: the cause, where it is not the noise between seeds."""
    same_as: str | None = None
    """`effects` or `grid`, if that list has the same contrast and so gives the verdict."""
    p_value: float | None = None
    """Two-sided and unadjusted."""
    seeds_needed: int | None = None
    """With `cannot tell`: how many would give a verdict four times in five, if size and spread
    are as they seem. None if there is one seed, or nothing to detect."""
    dropped: int = 0
    """Seeds that could not be used."""
    dropped_because: list[str] = []
    seed_noise: float | None = None
    """The standard deviation of a run's score between seeds, pooled over the arms."""
    item_noise: float | None = None
    """The standard error of a run's score, had other items been drawn. An interval has it only
    where the seeds tie."""
    at_chance: bool = False
    """No arm does better than a guesser."""


class PairedScores(NamedTuple):
    """One metric's scores, for the seeds in which all the arms can be compared."""

    rows: dict[Seed, list[Score]]
    obstacles: list[str]
    losses: set[str]

    def sums(self, weights: Sequence[float]) -> dict[Seed, float]:
        """What cancels but for rounding is zero."""
        sums = {}
        for seed, row in self.rows.items():
            terms = [weight * score.value for weight, score in zip(weights, row, strict=True)]
            total = math.fsum(terms)
            sums[seed] = total if abs(total) > ROUNDING * max(map(abs, terms)) else 0.0
        return sums


def seed_order(seed: Seed) -> tuple[bool, Seed]:
    return isinstance(seed, str), seed


def _obstacle(row: Sequence[Score]) -> str | None:
    if not all(math.isfinite(score.value) for score in row):
        return "a run has no score"
    if any(score.basis != row[0].basis for score in row):
        return "the runs were scored on different text"
    if len({score.auto_precision for score in row} - {None}) > 1:
        return "`train.precision: auto` resolved differently"
    return None


def is_scored(scores: Scores, metric: str, arms: Iterable[str]) -> bool:
    """Whether each arm has the metric in some seed."""
    values = ((run[metric].value for run in scores[arm].values() if metric in run) for arm in arms)
    return all(any(map(math.isfinite, own)) for own in values)


def pair_scores(scores: Scores, metric: str, arms: Sequence[str]) -> PairedScores:
    sample, seen = PairedScores({}, [], set()), set()
    for seed in sorted({seed for arm in arms for seed in scores[arm]}, key=seed_order):
        row = [scores[arm].get(seed, {}).get(metric, Score(math.nan)) for arm in arms]
        origins = tuple(score.origin for score in row)
        if obstacle := _obstacle(row):
            sample.obstacles.append(obstacle)
            sample.losses.update(score.lost for score in row if score.lost)
        elif origins[0] and origins in seen:
            sample.obstacles.append("the seed changes nothing in either run")
        else:
            seen.add(origins)
            sample.rows[seed] = row
    return sample


def variance(values: Sequence[float]) -> float:
    if min(values) == max(values):
        return 0.0
    mean = statistics.fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)


def mean_with_interval(values: Sequence[float]) -> tuple[float, float | None, float | None]:
    mean = statistics.fmean(values)
    if (count := len(values)) < 2:
        return mean, None, None
    from scipy.special import stdtrit

    margin = float(stdtrit(count - 1, 1 - ALPHA / 2)) * math.sqrt(variance(values) / count)
    return mean, mean - margin, mean + margin


def _item_noise(scores: Sequence[Score]) -> float | None:
    squares = [score.error**2 for score in scores if score.error is not None]
    return math.sqrt(statistics.fmean(squares)) if squares else None


def _is_at_chance(runs: Sequence[Score]) -> bool:
    """Within two standard errors of it, or below. Where those are unknown, the seeds decide."""
    if not (chances := [run.chance for run in runs if run.chance is not None]):
        return False
    mean, low, _ = mean_with_interval([run.value for run in runs])
    if (error := _item_noise(runs)) is not None:
        low = mean - 2 * error
    return (mean if low is None else low) <= statistics.fmean(chances)


def noise_fields(sample: PairedScores) -> dict[str, Any]:
    """The fields of an estimate that do not depend on its weights."""
    fields: dict[str, Any] = {
        "dropped": len(sample.obstacles),
        "dropped_because": sorted(set(sample.obstacles)),
    }
    if arms := list(zip(*sample.rows.values(), strict=True)):
        fields["item_noise"] = _item_noise([score for arm in arms for score in arm])
        fields["at_chance"] = all(map(_is_at_chance, arms))
    if len(sample.rows) > 1:
        spreads = (variance([score.value for score in arm]) for arm in arms)
        fields["seed_noise"] = math.sqrt(statistics.fmean(spreads))
    return fields


def format_interval(estimate: Estimate) -> str:
    if estimate.low is None or estimate.high is None:
        return "" if estimate.withheld_because or estimate.dropped else "needs 2 seeds"
    return f"{format_signed(estimate.low)} to {format_signed(estimate.high)}"


def format_signed(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:+.1e}" if 0 < abs(value) < 5e-5 else f"{value:+.4f}"


def why_no_verdict(estimate: Estimate) -> str | None:
    """Where an interval that covers zero is not the reason."""
    low, high = estimate.low or 0, estimate.high or 0
    corrected = estimate.verdict == "cannot tell" and (low > 0 or high < 0)
    return estimate.withheld_because or (CORRECTED if corrected else None)


def remarks(estimate: Estimate) -> str:
    """What a reader should know beside its verdict."""
    parts = [cause] if (cause := why_no_verdict(estimate)) else []
    parts += [f"about {estimate.seeds_needed:,} seeds would tell"] if estimate.seeds_needed else []
    parts += ["at chance"] * estimate.at_chance
    return "; ".join(parts + [f"{estimate.dropped} seed(s) dropped"] * bool(estimate.dropped))
