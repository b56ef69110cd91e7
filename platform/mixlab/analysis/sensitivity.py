"""Measures how well each metric tells the arms apart, and how small an effect a design can find."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import fmean

from pydantic import BaseModel

from mixlab.analysis.effects import Effect
from mixlab.analysis.estimates import ALPHA, MISSING_REASONS, POWER, finite_scores, variance
from mixlab.analysis.pooling import connected_arms
from mixlab.analysis.verdicts import Verdicts, sign_p_values

MORE_SEEDS = (1, 2, 4)
"""The multiples of the present number of seeds for which the detectable effect is given."""


class Sensitivity(BaseModel):
    """One metric's signal and noise, over one set of arms that baselines connect."""

    metric: str
    baseline: str
    """The baseline to which these arms lead back."""
    arms: int
    signal: float
    """The standard deviation of the arms' mean scores."""
    noise: float
    """The standard deviation of a run's score between seeds, pooled over the arms."""
    signal_to_noise: float | None
    """It is None if the score does not vary between seeds."""
    detectable: dict[int, float]
    """By number of seeds, the size of effect that gets a verdict on its sign with 80% power."""
    unequal_spreads: bool = False
    """Whether the noise was pooled although the arms' spreads look unequal."""


@cache
def _errors_needed(freedom: float, alpha: float) -> float:
    """Return how many standard errors large an effect must be for a t test to have POWER."""
    from scipy.special import chdtri, nctdtrinc, stdtrit

    critical = -float(stdtrit(freedom, alpha / 2))
    if critical > 100:  # The mean's own error is negligible here, and scipy's search fails.
        return critical * math.sqrt(chdtri(freedom, 1 - POWER) / freedom)
    return float(nctdtrinc(freedom, 1 - POWER, critical))


def _detectable(effects: Sequence[Effect], seeds: int, alpha: float) -> dict[int, float]:
    """Return the root mean square over these effects of what each could find, by seeds."""

    def square(effect: Effect, count: int) -> float:
        per_seed = (effect.degrees_of_freedom or 0) / (seeds - 1) if effect.pooled else 1
        return (_errors_needed(per_seed * (count - 1), alpha) * (effect.spread or 0)) ** 2 / count

    counts = [seeds * factor for factor in MORE_SEEDS] if effects else []
    return {n: math.sqrt(fmean(square(effect, n) for effect in effects)) for n in counts}


def sensitivities(
    effects: Sequence[Effect], metrics: Sequence[str], verdicts: Verdicts
) -> list[Sensitivity]:
    """Return each metric's sensitivity, from the effects that have two seeds and lost no run."""
    by_metric, found = defaultdict(list), []
    for effect in effects:
        by_metric[effect.metric].append(effect)
    for metric in metrics:
        alpha = ALPHA / max(1, len(sign_p_values(by_metric[metric])))
        usable = {
            effect.arm: effect
            for effect in by_metric[metric]
            if effect.pairs > 1 and effect.withheld_because not in MISSING_REASONS
        }
        for arms in connected_arms((arm, effect.baseline) for arm, effect in usable.items()):
            runs = (finite_scores(verdicts.scores, metric, arm).values() for arm in arms)
            values = [[score.value for score in own] for own in runs]
            signal = math.sqrt(variance([fmean(own) for own in values]))
            noise = math.sqrt(fmean(map(variance, values)))
            own = [usable[arm] for arm in arms if arm in usable]
            noisy = [e for e in own if e.spread and e.verdict_low is not None]
            pool = verdicts.pools.get(metric, {}).get(arms[0])
            found.append(
                Sensitivity(
                    metric=metric,
                    baseline=arms[0],
                    arms=len(arms),
                    signal=signal,
                    noise=noise,
                    signal_to_noise=signal / noise if noise else None,
                    detectable=_detectable(noisy, max(effect.pairs for effect in own), alpha),
                    unequal_spreads=bool(pool and pool.unequal),
                )
            )
    return found
