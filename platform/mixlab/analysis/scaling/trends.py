"""Decides whether each effect in a ladder holds, fades or turns as compute grows.

That one size has a verdict and another has none shows no change. So a trend is a test of its own,
on a contrast between two sizes' effects within each seed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from pydantic import BaseModel

from mixlab.analysis.effects import Effect
from mixlab.analysis.estimates import MISSING_REASONS, Estimate, Scores, Verdict, pair_scores
from mixlab.analysis.scaling.multiples import ComputeCurve, compute_curve
from mixlab.analysis.verdicts import Hypothesis, Verdicts

HOLDS = 0.5
"""An effect holds if the largest size is shown to keep this share of its peak."""
FADES = 0.75
"""An effect fades if it is shown to shrink, and is measured at no more than this share."""
_SIGNS = {"higher": 1, "lower": -1}


class LadderArm(NamedTuple):
    """An arm's place in a ladder."""

    variant: str
    """The name that the arm shares with its counterparts at the other sizes and ratios."""
    size: str
    ratio: float
    flops: float


class RungEffect(BaseModel):
    """An effect at one size. The list `effects` has the rest of it, under the same `arm`."""

    arm: str
    size: str
    flops: float
    difference: float | None
    verdict: Verdict
    verdict_low: float | None
    verdict_high: float | None
    compute_multiple: float | None = None
    """The compute that the baseline needs to match the arm's score, over the arm's own compute."""
    multiple_low: float | None = None
    multiple_high: float | None = None
    """The multiples at the ends of the verdict's interval. One that is out of reach is None."""
    extrapolated: bool = False
    """Whether the arm's score lies beyond all of the baseline's."""


class Trend(BaseModel):
    metric: str
    arm: str
    baseline: str
    tokens_per_parameter: float
    trend: Literal["holds", "fades", "turns", "cannot tell"] = "cannot tell"
    grows: bool = False
    """Whether an effect that holds is also shown to grow."""
    p_value: float | None = None
    """The largest unadjusted p-value among the tests that the trend rests on."""
    withheld_because: str | None = None
    rungs: list[RungEffect]

    @property
    def largest_with_verdict(self) -> RungEffect:
        """The largest size that has a verdict, or else the largest of all."""
        return max(reversed(self.rungs), key=lambda rung: rung.verdict != "cannot tell")

    def subject(self, *, with_ratio: bool) -> str:
        return self.arm + f" at {self.tokens_per_parameter:g} tokens per parameter" * with_ratio


def _sign(estimate: Estimate) -> int:
    return _SIGNS.get(estimate.verdict, 0)


def _contrast(scores: Scores, smaller: Effect, larger: Effect, share: float) -> Hypothesis:
    """Return the hypothesis that the larger size's effect is this share of the smaller size's."""
    arms = (larger.arm, larger.baseline, smaller.arm, smaller.baseline)
    sample = pair_scores(scores, larger.metric, arms)
    return Hypothesis(Estimate(metric=larger.metric), sample, (1, -1, -share, share))


class _TrendTests:
    """The two contrasts that decide one trend, given its effects from the smallest size up."""

    def __init__(self, scores: Scores, effects: Sequence[Effect]) -> None:
        self.effects, (*smaller, self.last) = effects, effects
        self.first = next(filter(_sign, smaller), smaller[0])
        self.sign = _sign(self.first) or _sign(self.last)
        peak = max(smaller, key=lambda effect: self.sign * (effect.difference or 0))
        self.change = _contrast(scores, self.first, self.last, 1)
        self.kept = _contrast(scores, peak, self.last, HOLDS)

    def decide(self, trend: Trend) -> None:
        """Fill in the trend, once both contrasts have their verdicts."""
        first, last, change, kept = self.first, self.last, self.change.estimate, self.kept.estimate
        causes = (effect.withheld_because for effect in self.effects)
        if lost := next((cause for cause in causes if cause in MISSING_REASONS), None):
            trend.withheld_because = lost
            return
        clearest = {
            _sign(effect): effect
            for effect in sorted(filter(_sign, self.effects), key=lambda e: -(e.p_value or 0))
        }
        sign, grounds = self.sign, list[Estimate]()
        shrunk = sign * (last.difference or 0) <= FADES * sign * (first.difference or 0)
        if all(effect.verdict == "same" for effect in self.effects):
            trend.trend = "holds"
            trend.p_value = max(effect.equivalence_p_value or 0 for effect in self.effects)
        elif len(clearest) == 2:
            trend.trend, grounds = "turns", [*clearest.values()]
        elif _sign(first) and _sign(change) == -sign and shrunk:
            trend.trend, grounds = "fades", [first, change]
        elif sign and last.verdict != "cannot tell" and _sign(kept) == sign:
            trend.grows = _sign(change) == sign and _sign(last) == sign
            if _sign(first) or trend.grows:
                trend.trend, grounds = "holds", [first if _sign(first) else change, kept]
        if grounds:
            trend.p_value = max(estimate.p_value or 0 for estimate in grounds)


def _rung_effect(
    scores: Scores, effect: Effect, arm: LadderArm, curve: ComputeCurve | None
) -> RungEffect:
    shared = effect.model_dump(include=set(RungEffect.model_fields))
    found = RungEffect(size=arm.size, flops=arm.flops, **shared)
    if curve is None or effect.difference is None or effect.withheld_because in MISSING_REASONS:
        return found
    baseline = fmean(_values(scores, effect.metric, effect.baseline))

    def multiple(difference: float | None) -> float | None:
        flops = None if difference is None else curve.flops_for(baseline + difference)
        return flops and flops / arm.flops

    if (value := multiple(effect.difference)) is not None:
        ends = [effect.verdict_low, effect.verdict_high]
        ends = ends if curve.scores[-1] > curve.scores[0] else ends[::-1]
        found.compute_multiple, found.multiple_low, found.multiple_high = (
            value,
            *map(multiple, ends),
        )
        found.extrapolated = not curve.spans(baseline + effect.difference)
    return found


def _values(scores: Scores, metric: str, arm: str) -> list[float]:
    """Return an arm's scores, or none if it lost a run, since the rest are no fair sample."""
    sample = pair_scores(scores, metric, [arm])
    return [] if sample.losses else [row[0].value for row in sample.rows.values()]


def _series(effects: Sequence[Effect], arms: Mapping[str, LadderArm]) -> Iterator[list[Effect]]:
    """Yield the effects of each variant and ratio that has two or more sizes, smallest first."""
    found = defaultdict(list)
    for effect in sorted(effects, key=lambda effect: arms[effect.baseline].flops):
        found[arms[effect.arm].variant, arms[effect.arm].ratio].append(effect)
    order = dict.fromkeys((arm.variant, arm.ratio) for arm in arms.values())
    return (found[key] for key in order if len(found[key]) > 1)


def find_trends(
    scores: Scores,
    effects: Sequence[Effect],
    arms: Mapping[str, LadderArm],
    directions: Mapping[str, bool | None],
) -> list[Trend]:
    """Return the trend of each effect. `directions` says for each metric if higher is better."""
    trends, by_metric = [], defaultdict(list)
    for effect in effects:
        by_metric[effect.metric].append(effect)
    for metric, higher in directions.items():
        family = [_TrendTests(scores, own) for own in _series(by_metric[metric], arms)]
        signed = [tests for tests in family if tests.sign]
        Verdicts(scores, {}).decide("change", [tests.change for tests in signed])
        Verdicts(scores, {}).decide("kept", [tests.kept for tests in signed])
        for tests in family:
            baselines, own = [effect.baseline for effect in tests.effects], arms[tests.last.arm]
            curve = compute_curve(
                [arms[name].flops for name in baselines],
                [_values(scores, metric, name) for name in baselines],
                higher_is_better=higher,
            )
            trend = Trend(
                metric=metric,
                arm=own.variant,
                baseline=arms[baselines[0]].variant,
                tokens_per_parameter=own.ratio,
                rungs=[_rung_effect(scores, e, arms[e.arm], curve) for e in tests.effects],
            )
            tests.decide(trend)
            trends.append(trend)
    return trends
