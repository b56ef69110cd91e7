"""Computes all the statistics that compare arms, for a study or for a user's table of scores."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from mixlab.analysis.confounds import Confound
from mixlab.analysis.decisions import Decision
from mixlab.analysis.design import DesignPoint, Sweep, find_sweeps, group_points
from mixlab.analysis.effects import (
    Effect,
    GridEffect,
    Slope,
    grid_effects,
    list_metrics,
    paired_effects,
    slopes,
)
from mixlab.analysis.estimates import Scores, Verdicts
from mixlab.analysis.permutation import PermutationTest, permutation_test
from mixlab.evals.metrics import is_diagnostic, outcome_metrics


class Comparison(BaseModel):
    findings: list[str] = []
    """The main results, in plain sentences."""
    effects: list[Effect] = []
    slopes: list[Slope] = []
    grid: list[GridEffect] = []
    permutation_tests: list[PermutationTest] = []
    decisions: list[Decision] = []
    confounds: list[Confound] = []
    notes: list[str] = []


def all_sweeps(points: Sequence[DesignPoint]) -> list[Sweep]:
    return [line for group in group_points(points) for line in find_sweeps(group)]


def compare_arms(
    scores: Scores,
    baselines: Mapping[str, str],
    points: Sequence[DesignPoint],
    suites: Mapping[str, Sequence[str]],
) -> Comparison:
    """Return the effects, slopes, grid effects and permutation tests of the arms.

    `suites` names the sets of metrics whose slopes are tested together.
    """
    metrics = [
        metric for metric in outcome_metrics(list_metrics(scores)) if not is_diagnostic(metric)
    ]
    lines, verdicts = all_sweeps(points), Verdicts()
    effects = paired_effects(scores, baselines, verdicts)
    grid = grid_effects(scores, metrics, group_points(points), verdicts)
    tests = (permutation_test(scores, *suite, line) for suite in suites.items() for line in lines)
    reasons = sorted({reason for effect in effects for reason in effect.dropped_because})
    return Comparison(
        effects=effects,
        slopes=slopes(scores, metrics, lines, verdicts),
        grid=grid,
        permutation_tests=list(filter(None, tests)),
        notes=[f"Pairs were dropped from the effects because {reason}." for reason in reasons],
    )
