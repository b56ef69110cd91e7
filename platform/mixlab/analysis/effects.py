"""What each arm did to each metric, against its baseline, paired by seed."""

from collections.abc import Mapping
from statistics import fmean

from mixlab.analysis.estimates import (
    Estimate,
    Sample,
    Scores,
    Seed,
    described,
    is_scored,
    sample_of,
)
from mixlab.analysis.verdicts import Contrast, Verdicts
from mixlab.evals.metrics import along_the_way, is_diagnostic, outcomes


class Effect(Estimate):
    arm: str
    baseline: str
    difference: float | None = None
    """The arm's score less the baseline's, averaged over the pairs."""
    pairs: int
    differences: dict[Seed, float]
    """Each pair's own, by seed."""


def metrics_of(scores: Scores) -> list[str]:
    return list(
        dict.fromkeys(m for seeds in scores.values() for run in seeds.values() for m in run)
    )


def paired_effects(
    scores: Scores, baselines: Mapping[str, str], verdicts: Verdicts | None = None
) -> list[Effect]:
    effects: list[Effect] = []
    verdicts = verdicts or Verdicts()
    for metric in outcomes(metrics_of(scores)):
        optional = is_diagnostic(metric) or along_the_way(metric)  # which only some arms have
        samples = {
            pair: sample_of(scores, metric, pair)
            for pair in baselines.items()
            if not optional or is_scored(scores, metric, pair)
        }
        family = [
            (_effect(sample, metric, *pair), sample)
            for pair, sample in samples.items()
            if sample.rows or not is_diagnostic(metric)
        ]
        verdicts.decide("effects", [Contrast(*each, (1, -1)) for each in family])
        effects += (effect for effect, _ in family)
    return effects


def _effect(sample: Sample, metric: str, arm: str, baseline: str) -> Effect:
    differences = sample.sums((1, -1))
    return Effect(
        metric=metric,
        arm=arm,
        baseline=baseline,
        difference=fmean(differences.values()) if differences else None,
        pairs=len(differences),
        differences=differences,
        **described(sample),
    )
