"""Turns an effect into a multiple of compute: what the baseline needs to match the arm's score."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from mixlab.analysis.estimates import variance

REACH = 10
"""The curve is extended past its ends by at most this factor of compute."""


class ComputeCurve(NamedTuple):
    """The baseline's mean score against the logarithm of its FLOPs, straight between the sizes.

    It passes through the measured means, so a multiple is above 1 just when the arm is better.
    """

    scores: Sequence[float]
    logs: Sequence[float]

    def flops_for(self, score: float) -> float | None:
        """Return the FLOPs at which the baseline has this score, or None if out of reach."""
        direction = self.scores[-1] - self.scores[0]
        place = sum((score - inner) * direction > 0 for inner in self.scores[1:-1])
        (first, second), (start, end) = (each[place : place + 2] for each in self)
        found = start + (end - start) * (score - first) / (second - first)
        is_near = self.logs[0] - math.log(REACH) <= found <= self.logs[-1] + math.log(REACH)
        return math.exp(found) if is_near else None

    def spans(self, score: float) -> bool:
        return min(self.scores) <= score <= max(self.scores)


def compute_curve(
    flops: Sequence[float], seeds: Sequence[Sequence[float]], *, higher_is_better: bool | None
) -> ComputeCurve | None:
    """Return the curve, or None unless each size beats the last by over two standard errors.

    `seeds` has the baseline's scores at each size.
    """
    if higher_is_better is None or len(seeds) < 2 or not all(seeds):
        return None
    for smaller, larger in itertools.pairwise(seeds):
        gain = (fmean(larger) - fmean(smaller)) * (1 if higher_is_better else -1)
        if gain <= 2 * math.sqrt(sum(variance(own) / len(own) for own in (smaller, larger))):
            return None
    return ComputeCurve([*map(fmean, seeds)], [*map(math.log, flops)])
