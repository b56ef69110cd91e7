"""All the statistics of a table of scores, whether it is a study's or anyone else's."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from mixlab.analysis.confounds import Confound
from mixlab.analysis.decisions import Decision
from mixlab.analysis.effects import Effect, metrics_of, paired_effects
from mixlab.analysis.estimates import Scores
from mixlab.analysis.permutation import PermutationTest, permutation_test
from mixlab.analysis.points import Line, Point, groups_of, lines_of
from mixlab.analysis.trends import GridEffect, Slope, grid_effects, slopes
from mixlab.analysis.verdicts import Verdicts
from mixlab.evals.metrics import is_diagnostic, outcomes


class Comparison(BaseModel):
    findings: list[str] = []
    """In plain sentences."""
    effects: list[Effect] = []
    slopes: list[Slope] = []
    grid: list[GridEffect] = []
    permutation_tests: list[PermutationTest] = []
    decisions: list[Decision] = []
    confounds: list[Confound] = []
    notes: list[str] = []


def all_lines(points: Sequence[Point]) -> list[Line]:
    return [line for group in groups_of(points) for line in lines_of(group)]


def compare_arms(
    scores: Scores,
    baselines: Mapping[str, str],
    points: Sequence[Point],
    suites: Mapping[str, Sequence[str]],
) -> Comparison:
    """`suites` has the sets of metrics whose slopes are tested together."""
    metrics = [metric for metric in outcomes(metrics_of(scores)) if not is_diagnostic(metric)]
    lines, verdicts = all_lines(points), Verdicts()
    effects = paired_effects(scores, baselines, verdicts)
    grid = grid_effects(scores, metrics, groups_of(points), verdicts)
    tests = (permutation_test(scores, *suite, line) for suite in suites.items() for line in lines)
    reasons = sorted({reason for effect in effects for reason in effect.dropped_because})
    return Comparison(
        effects=effects,
        slopes=slopes(scores, metrics, lines, verdicts),
        grid=grid,
        permutation_tests=list(filter(None, tests)),
        notes=[f"Pairs were dropped from the effects because {reason}." for reason in reasons],
    )
