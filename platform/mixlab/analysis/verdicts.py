"""Computes the intervals and Holm-corrected verdicts of estimates, and when to withhold them."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from mixlab.analysis.estimates import (
    ALPHA,
    FAILED,
    MISFIT,
    MISSING_REASONS,
    ROUNDING,
    TIED,
    UNFINISHED,
    Estimate,
    PairedScores,
    Verdict,
    mean_with_interval,
    variance,
)

POWER = 0.8
MAX_SEEDS = 10**6
UNCHECKED = "too few arms to check the line"
_OPPOSITE: dict[Verdict, Verdict] = {"higher": "lower", "lower": "higher"}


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
