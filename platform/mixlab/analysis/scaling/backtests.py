"""Gives a law's predictions intervals, from how far it missed sizes that were hidden from it.

Resampling the runs would show only their noise. A back-test also shows the error of the law's form.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mixlab.analysis.estimates import ALPHA
from mixlab.analysis.scaling.law import Array, Losses, PowerLaw, fit_law

LEAST_SIZES = 3
MOST_BACKTESTS = 4
DRIFT = 0.01
"""The relative error that is allowed for each tenfold step beyond the runs, since a law may bend
where no back-test can see it."""
CLIP, CLIPPED_VARIANCE = 1.5, 0.7785
"""Huber's usual bound in standard deviations, and the variance of a normal clipped there."""


class Backtest(NamedTuple):
    """The runs of one size, and the law that was fitted to the smaller sizes alone."""

    hidden: Losses
    law: PowerLaw


def run_backtests(losses: Losses) -> list[Backtest]:
    """Predict each of the largest sizes from those below it. Three sizes leave none to hide."""
    sizes, parameters = losses.sizes, losses.parameters
    spans = list(zip(sizes, [*sizes[1:], math.inf], strict=True))[LEAST_SIZES:]
    return [
        Backtest(
            losses.where((parameters >= size) & (parameters < larger)),
            fit_law(losses.where(parameters < size)),
        )
        for size, larger in spans[-MOST_BACKTESTS:]
    ]


def _margin(variance: float, freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - ALPHA / 2)) * math.sqrt(variance) if freedom else 0.0


def _robust_variance(squares: Array) -> float:
    """Return the mean of squared errors, or Huber's estimate of their variance if that is less.

    The fit does not follow one bad run, so that run should not decide every interval either.
    """
    plain = robust = float(squares.mean())
    for _ in range(100):
        robust = float(np.minimum(squares, CLIP**2 * robust).mean()) / CLIPPED_VARIANCE
    return min(plain, robust)


def unit_margin(backtests: Sequence[Backtest], seeds: Sequence[Sequence[float]]) -> float:
    """Return the 95% margin of one log loss around the law, before any error of the fit.

    Each back-test's error is divided by the factor by which its own extrapolation magnified it.
    `seeds` has the losses behind each mean. Their noise is a floor, since a back-test may be lucky.
    """
    squares = np.concatenate(
        [law.errors(hidden) ** 2 / (1 + law.leverage(*hidden[:2])) for hidden, law in backtests]
    )
    freedom = sum(len(own) - 1 for own in seeds)
    noise = sum(float(np.log(own).var()) * len(own) for own in seeds) / max(1, freedom)
    noise *= float(np.mean([1 / len(own) for own in seeds]))
    return max(_margin(_robust_variance(squares), len(squares)), _margin(noise, freedom))


def log_margins(law: PowerLaw, unit: float, parameters: Array, tokens: Array) -> Array:
    """Return half the width of each prediction's interval, on the scale of logarithms."""
    decades = sum(
        abs(np.log10(asked / np.clip(asked, tried.min(), tried.max())))
        for asked, tried in ((parameters, law.losses.parameters), (tokens, law.losses.tokens))
    )
    fitted = unit * np.sqrt(1 + law.leverage(parameters, tokens))
    return np.asarray(np.hypot(fitted, DRIFT * decades))
