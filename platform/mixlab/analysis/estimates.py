"""Pairs the arms' scores by seed, and gives each estimate an interval and a verdict.

An estimate is a weighted sum of the arms' scores, taken within each seed and then tested across
seeds. An effect, a slope and an interaction differ only in their weights.

Intervals are unadjusted 95% intervals from Student's t. Verdicts are Holm-corrected within a
metric, so an interval that excludes zero can still have the verdict `cannot tell`. The verdict is
also withheld if the seeds tie, or if some seeds have lost their scores.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import fmean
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
"""The reasons for a missing score under which the remaining seeds are a biased sample."""

POWER = 0.8
MAX_SEEDS = 10**6
UNCHECKED = "too few arms to check the line"
_OPPOSITE: dict[Verdict, Verdict] = {"higher": "lower", "lower": "higher"}


class Score(NamedTuple):
    value: float
    basis: object = None
    """The text that the score was measured on. Scores are compared only if this is equal."""
    auto_precision: str | None = None
    """What `train.precision: auto` resolved to. Scores are not compared if this differs."""
    origin: str | None = None
    """The key of the step that measured it. Seeds that share one step count once."""
    error: float | None = None
    """The standard error that comes from the choice of items."""
    chance: float | None = None
    step: float | None = None
    """For a share of items, such as accuracy, the amount that one item adds."""
    lost: str | None = None
    """If the value is NaN, this is one of MISSING_REASONS."""


Scores = Mapping[str, Mapping[Any, Mapping[str, Score]]]
"""Scores by arm, then seed, then metric. A run without scores has an empty mapping."""


class Estimate(BaseModel):
    metric: str
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "cannot tell"
    withheld_because: str | None = None
    """The cause of a `cannot tell`, if it is not the noise between seeds."""
    same_as: str | None = None
    """This is `effects` or `grid` if that list has the same contrast and supplies the verdict."""
    p_value: float | None = None
    """The two-sided p-value, without any correction."""
    seeds_needed: int | None = None
    """For a `cannot tell`, the number of seeds that would give a verdict with 80% power.

    It assumes the observed size and spread. It is None with one seed, or with nothing to detect.
    """
    dropped: int = 0
    """The number of seeds that could not be used."""
    dropped_because: list[str] = []
    seed_noise: float | None = None
    """The standard deviation of a run's score between seeds, pooled over the arms."""
    item_noise: float | None = None
    """The standard error of a run's score that comes from the choice of items.

    An interval includes it only if the seeds tie.
    """
    at_chance: bool = False
    """Whether no arm does better than guessing."""


class PairedScores(NamedTuple):
    """One metric's scores, for the seeds in which all the arms can be compared."""

    rows: dict[Seed, list[Score]]
    obstacles: list[str]
    losses: set[str]

    def sums(self, weights: Sequence[float]) -> dict[Seed, float]:
        """Return each seed's weighted sum of scores. A sum within rounding error of 0 is 0."""
        sums = {}
        for seed, row in self.rows.items():
            terms = [weight * score.value for weight, score in zip(weights, row, strict=True)]
            total = math.fsum(terms)
            sums[seed] = total if abs(total) > ROUNDING * max(map(abs, terms)) else 0.0
        return sums


def seed_order(seed: Seed) -> tuple[bool, Seed]:
    return isinstance(seed, str), seed


def _drop_reason(row: Sequence[Score]) -> str | None:
    """Return the reason why one seed's scores cannot be compared, or None if they can."""
    if not all(math.isfinite(score.value) for score in row):
        return "a run has no score"
    if any(score.basis != row[0].basis for score in row):
        return "the runs were scored on different text"
    if len({score.auto_precision for score in row} - {None}) > 1:
        return "`train.precision: auto` resolved differently"
    return None


def is_scored(scores: Scores, metric: str, arms: Iterable[str]) -> bool:
    """Return whether each arm has the metric in at least one seed."""
    values = ((run[metric].value for run in scores[arm].values() if metric in run) for arm in arms)
    return all(any(map(math.isfinite, own)) for own in values)


def pair_scores(scores: Scores, metric: str, arms: Sequence[str]) -> PairedScores:
    """Collect one metric's scores by seed, and note why any seed had to be dropped."""
    sample, seen = PairedScores({}, [], set()), set()
    for seed in sorted({seed for arm in arms for seed in scores[arm]}, key=seed_order):
        row = [scores[arm].get(seed, {}).get(metric, Score(math.nan)) for arm in arms]
        origins = tuple(score.origin for score in row)
        if obstacle := _drop_reason(row):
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
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)


def mean_with_interval(values: Sequence[float]) -> tuple[float, float | None, float | None]:
    mean = fmean(values)
    if (count := len(values)) < 2:
        return mean, None, None
    from scipy.special import stdtrit

    margin = float(stdtrit(count - 1, 1 - ALPHA / 2)) * math.sqrt(variance(values) / count)
    return mean, mean - margin, mean + margin


def _item_noise(scores: Sequence[Score]) -> float | None:
    squares = [score.error**2 for score in scores if score.error is not None]
    return math.sqrt(fmean(squares)) if squares else None


def _is_at_chance(runs: Sequence[Score]) -> bool:
    """Return whether the mean is below chance or within two standard errors of it.

    If the item errors are unknown, the interval over seeds is used instead.
    """
    if not (chances := [run.chance for run in runs if run.chance is not None]):
        return False
    mean, low, _ = mean_with_interval([run.value for run in runs])
    if (error := _item_noise(runs)) is not None:
        low = mean - 2 * error
    return (mean if low is None else low) <= fmean(chances)


def noise_fields(sample: PairedScores) -> dict[str, Any]:
    """Return the fields of an estimate that do not depend on its weights."""
    fields: dict[str, Any] = {
        "dropped": len(sample.obstacles),
        "dropped_because": sorted(set(sample.obstacles)),
    }
    if arms := list(zip(*sample.rows.values(), strict=True)):
        fields["item_noise"] = _item_noise([score for arm in arms for score in arm])
        fields["at_chance"] = all(map(_is_at_chance, arms))
    if len(sample.rows) > 1:
        spreads = (variance([score.value for score in arm]) for arm in arms)
        fields["seed_noise"] = math.sqrt(fmean(spreads))
    return fields


class ExtraVariance(NamedTuple):
    """A variance that the spread between seeds does not show. It is infinite if unknown."""

    variance: float
    freedom: float


class Hypothesis(NamedTuple):
    """An estimate to be tested, with the paired scores and the weights that it comes from."""

    estimate: Estimate
    sample: PairedScores
    weights: Sequence[float]
    misfit: ExtraVariance | None = None

    def identity(self) -> tuple[Hashable, bool]:
        """Return a key that all multiples of this contrast share, and this one's sign.

        Arms are identified by their scores, since two arms may be the same runs under two names.
        """
        merged: dict[tuple[float, ...], float] = defaultdict(float)
        for place, weight in enumerate(self.weights):
            merged[tuple(row[place].value for row in self.sample.rows.values())] += weight
        least = 1e-9 * max(map(abs, self.weights))
        terms = sorted((arm, weight) for arm, weight in merged.items() if abs(weight) > least)
        unit = terms[0][1] if terms else 1
        scaled = tuple((arm, round(weight / unit, 9)) for arm, weight in terms)
        return (self.estimate.metric, tuple(self.sample.rows), scaled), unit > 0


def holm_threshold(p_values: Sequence[float]) -> float:
    """Return the largest p-value that Holm's method rejects, or -1 if it rejects none."""
    threshold = -1.0
    for rank, p_value in enumerate(sorted(p_values)):
        if p_value > ALPHA / (len(p_values) - rank):
            break
        threshold = p_value
    return threshold


def is_pending(estimate: Estimate) -> bool:
    """Return whether the estimate may still be tested once its runs have finished.

    Such an estimate counts in the correction already, so that no verdict is taken back later.
    """
    return estimate.withheld_because in (FAILED, UNFINISHED)


def _seeds_needed(size: float, seeds: int, alpha: float) -> int | None:
    """Return the number of seeds that a t test needs. `size` is the mean over its deviation."""
    from scipy.special import stdtrit

    def is_enough(n: int) -> bool:
        return bool(size * math.sqrt(n) >= stdtrit(n - 1, 1 - alpha / 2) + stdtrit(n - 1, POWER))

    least = max(seeds + 1, math.floor(min(MAX_SEEDS, (2.8 / size) ** 2)))  # normal approximation
    more = range(least, min(MAX_SEEDS, least + least * 8 + 64))
    place = bisect_left(more, True, key=is_enough)
    return more[place] if place < len(more) else None


def _tie(contrast: Hypothesis, values: Sequence[float]) -> ExtraVariance | None:
    """If the seeds tie, return the item noise, which must then stand in for their spread.

    Seeds tie if they agree up to rounding. They also tie if they are one item apart on a difference
    that is itself within the item noise.
    """
    arms = list(zip(*contrast.sample.rows.values(), strict=True))
    noise, step, size = 0.0, 0.0, 0.0
    for weight, scores in zip(contrast.weights, arms, strict=True):
        errors = (math.inf if s.error is None else max(s.error, s.step or 0) for s in scores)
        noise += weight**2 * fmean(error**2 for error in errors) if weight else 0
        step = max(step, abs(weight) * max(score.step or 0 for score in scores))
        size = max(size, abs(weight) * max(abs(score.value) for score in scores))
    apart = max(values) - min(values)
    exact = apart <= max(0.15 * step, 1e-9 * size)
    near = apart <= 1.5 * step and fmean(values) ** 2 <= noise < math.inf
    return ExtraVariance(noise or math.inf, math.inf) if exact or near else None


def _widen(estimate: Estimate, values: Sequence[float], noises: Sequence[ExtraVariance]) -> None:
    """Add variances to the estimate by Satterthwaite's rule. The interval never gets narrower."""
    from scipy.special import stdtr, stdtrit

    parts = [ExtraVariance(variance(values) / len(values), len(values) - 1), *noises]
    mean, total = fmean(values), sum(part.variance for part in parts)
    freedom = 1 / max(1e-9, sum((part.variance / total) ** 2 / part.freedom for part in parts))
    margin = float(stdtrit(freedom, 1 - ALPHA / 2)) * math.sqrt(total)
    if estimate.high is not None and mean + margin > estimate.high:
        estimate.low, estimate.high = mean - margin, mean + margin
    p_value = 2 * float(stdtr(freedom, -abs(mean) / math.sqrt(total)))
    estimate.p_value = max(estimate.p_value or 0, p_value)


def _test(contrast: Hypothesis, values: Sequence[float]) -> str | None:
    """Fill in the estimate's interval and p-value, and return the cause if they were widened."""
    estimate = contrast.estimate
    estimate.withheld_because = next(
        (c for c in MISSING_REASONS if c in contrast.sample.losses), None
    )
    if len(values) < 2:
        return None
    from scipy.special import stdtr

    mean, estimate.low, estimate.high = mean_with_interval(values)
    error = math.sqrt(variance(values) / len(values))
    if estimate.withheld_because or not (error or mean):  # Both arms may be the same runs.
        return None
    p_value = 2 * float(stdtr(len(values) - 1, -abs(mean) / error)) if error else 0.0
    given = {MISFIT: contrast.misfit, TIED: _tie(contrast, values) if p_value <= ALPHA else None}
    noises = {cause: noise for cause, noise in given.items() if noise}
    if unknown := [cause for cause, noise in noises.items() if math.isinf(noise.variance)]:
        estimate.withheld_because = UNCHECKED if unknown[0] == MISFIT else TIED
        return None
    estimate.p_value = p_value
    if noises:
        _widen(estimate, values, [*noises.values()])
    return next(iter(noises), None)


class Verdicts:
    """Gives verdicts to lists of estimates. A contrast in two lists keeps its first verdict."""

    def __init__(self) -> None:
        self._first: dict[Hashable, tuple[str, Estimate, bool]] = {}

    def decide(self, name: str, family: Sequence[Hypothesis]) -> None:
        """Fill in the intervals and verdicts of one metric's estimates in the list `name`."""
        identities = [contrast.identity() for contrast in family]
        tested = []
        for contrast, (key, _) in zip(family, identities, strict=True):
            if key in self._first:  # A measured difference does not depend on a line's fit.
                contrast = contrast._replace(misfit=None)
            values = list(contrast.sample.sums(contrast.weights).values())
            cause = _test(contrast, values)
            if (p_value := contrast.estimate.p_value) is not None:
                tested.append((p_value, contrast.estimate, values, cause))
        p_values = [each[0] for each in tested] + [1.0 for c in family if is_pending(c.estimate)]
        threshold = holm_threshold(p_values)
        for p_value, estimate, values, cause in tested:
            if p_value <= threshold:
                estimate.verdict = "higher" if fmean(values) > 0 else "lower"
            elif cause:
                estimate.withheld_because = cause
            elif (size := abs(fmean(values)) / math.sqrt(variance(values))) > ROUNDING:
                estimate.seeds_needed = _seeds_needed(size, len(values), ALPHA / len(p_values))
        for (estimate, sample, *_), (key, sign) in zip(family, identities, strict=True):
            if not sample.rows or estimate.withheld_because in MISSING_REASONS:
                continue
            source, first, first_sign = self._first.setdefault(key, (name, estimate, sign))
            if source != name:
                flipped = _OPPOSITE.get(first.verdict, first.verdict)
                estimate.verdict = first.verdict if sign == first_sign else flipped
                estimate.same_as, estimate.seeds_needed = source, first.seeds_needed
                estimate.withheld_because = first.withheld_because
