"""Turns the limits on metrics into bounds that allow for each fit's error."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mixlab.analysis.mixtures.fits import MetricFit, Scores
from mixlab.analysis.mixtures.regressors import Floats
from mixlab.analysis.mixtures.targets import MetricLimit
from mixlab.errors import InputError


class MetricBound(NamedTuple):
    metric: str
    is_upper: bool
    value: float
    margin: float
    """How far inside the bound a prediction must lie."""
    spread: float
    """The metric's standard deviation over the mixtures, which makes its excess comparable."""

    def slack(self, scores: Scores) -> Floats:
        """Return how far inside the bound each score lies."""
        return (self.value - scores[self.metric]) * (1 if self.is_upper else -1)

    def __str__(self) -> str:
        return f"at {'most' if self.is_upper else 'least'} {self.value:.4g}"


def find_bounds(
    limits: Sequence[MetricLimit], fits: Mapping[str, MetricFit], present: Mapping[str, float]
) -> list[MetricBound]:
    """Return each limit as a number. `present` has the present mixture's scores, if known."""
    bounds = []
    for limit in limits:
        fit, value = fits[limit.metric], limit.bound(present.get(limit.metric))
        # The present mixture's score has an error of its own.
        margin = fit.error_near(value) * (1 if limit.fraction is None else math.sqrt(2))
        bounds.append(MetricBound(limit.metric, limit.is_upper, value, margin, fit.scores.std()))
    upper = {bound.metric: bound for bound in bounds if bound.is_upper}
    for bound in bounds:
        if bound.metric in upper and bound.value > (other := upper[bound.metric]).value:
            raise InputError(f"{bound.metric} cannot be {bound} and {other}. Correct one.")
    return bounds


def excess(bounds: Sequence[MetricBound], scores: Scores, *, predicted: bool) -> Floats:
    """Return how far each mixture lies outside the bounds. A prediction needs their margins too."""
    total = np.zeros(len(next(iter(scores.values()))))
    for bound in bounds:
        total += np.maximum(0, predicted * bound.margin - bound.slack(scores)) / bound.spread
    return total


def unmet_limits(
    bounds: Sequence[MetricBound], nearest: Mapping[str, float], scores: Scores
) -> InputError:
    """Return the error for limits that nothing meets, given the nearest mixture's predictions."""
    shares = ", ".join(f"{name} {share:g}" for name, share in nearest.items())
    told = (
        f"{bound.metric} of {scores[bound.metric][0]:.4g} ± {bound.margin:.2g} (limit: {bound})"
        for bound in bounds
    )
    is_close = all(bound.slack(scores)[0] >= -bound.margin for bound in bounds)
    if is_close:
        verdict = "the fit cannot tell whether another would"
        advice = "Loosen a limit, or run more mixtures near that one."
    else:
        verdict = "none is predicted to, within max_epochs and the shares that were tried"
        advice = "Loosen a limit, or try a wider range of shares."
    return InputError(
        f"no mixture that was tried meets the limits, and {verdict}. The nearest is {shares}, with "
        f"a predicted {' and '.join(told)}. {advice}"
    )


def limit_notes(bounds: Sequence[MetricBound], scores: Scores) -> list[str]:
    """Say which limits hold the chosen mixture back, and which it may miss."""
    notes = []
    for bound in bounds:
        if (spare := bound.slack(scores)[0] - bound.margin) < 0:
            notes.append(
                f"{bound.metric} was {bound} when this mixture was tried, but the fit cannot tell "
                "whether it would be again."
            )
        elif spare < 0.25 * bound.margin + 0.02 * bound.spread:
            notes.append(
                f"{bound.metric} is at its limit of {bound.value:.4g}, with a margin of "
                f"{bound.margin:.2g} for the fit's error. A looser limit may give a better score."
            )
    return notes
