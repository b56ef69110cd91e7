"""What each arm did to each metric, against its baseline, paired by seed."""

from collections.abc import Mapping
from statistics import fmean

from mixlab.analysis.estimates import (
    Estimate,
    PairedScores,
    Scores,
    Seed,
    is_scored,
    noise_fields,
    pair_scores,
)
from mixlab.analysis.verdicts import Hypothesis, Verdicts
from mixlab.evals.metrics import is_diagnostic, outcome_metrics, parse_step_metric


class Effect(Estimate):
    arm: str
    baseline: str
    difference: float | None = None
    """The arm's score less the baseline's, averaged over the pairs."""
    pairs: int
    differences: dict[Seed, float]
    """Each pair's own, by seed."""


def list_metrics(scores: Scores) -> list[str]:
    return list(
        dict.fromkeys(m for seeds in scores.values() for run in seeds.values() for m in run)
    )


def paired_effects(
    scores: Scores, baselines: Mapping[str, str], verdicts: Verdicts | None = None
) -> list[Effect]:
    effects: list[Effect] = []
    verdicts = verdicts or Verdicts()
    for metric in outcome_metrics(list_metrics(scores)):
        optional = is_diagnostic(metric) or parse_step_metric(metric)  # which only some arms have
        samples = {
            pair: pair_scores(scores, metric, pair)
            for pair in baselines.items()
            if not optional or is_scored(scores, metric, pair)
        }
        family = [
            (_effect(sample, metric, *pair), sample)
            for pair, sample in samples.items()
            if sample.rows or not is_diagnostic(metric)
        ]
        verdicts.decide("effects", [Hypothesis(*each, (1, -1)) for each in family])
        effects += (effect for effect, _ in family)
    return effects


def _effect(sample: PairedScores, metric: str, arm: str, baseline: str) -> Effect:
    differences = sample.sums((1, -1))
    return Effect(
        metric=metric,
        arm=arm,
        baseline=baseline,
        difference=fmean(differences.values()) if differences else None,
        pairs=len(differences),
        differences=differences,
        **noise_fields(sample),
    )
