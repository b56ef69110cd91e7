"""Fits one metric to the mixtures that were tried, and measures the fit's error."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixlab.analysis.mixtures.regressors import Floats, Predictor, Regressor, regressors
from mixlab.analysis.mixtures.suggestion import CrossValidation
from mixlab.errors import InputError

FOLDS = 5
MIN_MIXTURES = 4
MIN_NEIGHBOURS = 10

Scores = Mapping[str, Floats]
"""A score for each mixture or run, by metric."""


class MixtureScores(NamedTuple):
    sources: list[str]
    shares: Floats
    """The mixtures, as [runs, sources]."""
    scores: Scores
    """A score is NaN if the run has none, and infinite if the run diverged."""
    notes: list[str]


def mean_by_mixture(trials: MixtureScores) -> tuple[Floats, Scores]:
    """Return each mixture once with its mean scores, in an order independent of the input's.

    If seeds of one mixture lay on both sides of a fold, cross-validation would reward memorizing. A
    mixture that diverged in any seed is left out, because its other seeds would overrate it.
    """
    table = np.array([*trials.scores.values()])
    _, mixture = np.unique(trials.shares.round(9), axis=0, return_inverse=True)
    unstable = np.isin(mixture.ravel(), mixture.ravel()[np.isinf(table).any(0)])
    known = np.isfinite(table).all(0) & ~unstable
    shares, owners = np.unique(trials.shares[known].round(9), axis=0, return_inverse=True)
    if len(shares) < (least := max(MIN_MIXTURES, len(trials.sources) + 2)):
        raise InputError(
            f"{len(shares)} distinct mixture(s) have a {' and a '.join(trials.scores)}, and a fit "
            f"to {len(trials.sources)} sources takes at least {least}. Run more: a study's "
            "`random` draws them from a `dirichlet`."
        )
    order, means = np.random.default_rng(0).permutation(len(shares)), {}
    for metric, scores in trials.scores.items():
        own = np.bincount(owners.ravel(), scores[known]) / np.bincount(owners.ravel())
        if np.ptp(own) == 0:
            raise InputError(f"{metric} is the same for every mixture. Choose another metric.")
        means[metric] = own[order]
    return shares[order], means


def _cross_validate(regressor: Regressor, shares: Floats, scores: Floats) -> Floats:
    """Return the cross-validated prediction for each mixture."""
    folds, predicted = np.arange(len(shares)) % FOLDS, np.empty(len(shares))
    for fold in np.unique(folds):
        out = folds == fold
        predicted[out] = regressor(shares[~out], scores[~out])(shares[out])
    return predicted


def fit_quality(held_out: Floats, scores: Floats) -> CrossValidation:
    from scipy.stats import spearmanr

    rank = spearmanr(held_out, scores).statistic if np.ptp(held_out) and np.ptp(scores) else None
    return CrossValidation(rmse=np.sqrt(np.mean((held_out - scores) ** 2)), spearman=rank)


class MetricFit:
    """The regressor that cross-validates best on one metric. It predicts in the metric's units."""

    def __init__(self, shares: Floats, scores: Floats, *, maximize: bool) -> None:
        self.shares, self.scores = shares, scores
        # The mixing law is convex, so the regressors always see a cost.
        self._centre, self._scale = scores.mean(), scores.std() * (-1 if maximize else 1)
        self._costs = (scores - self._centre) / self._scale
        candidates = regressors(shares, self._costs)
        held_out = {
            name: self._centre + self._scale * _cross_validate(regressor, shares, self._costs)
            for name, (regressor, _) in candidates.items()
        }
        self.qualities = {name: fit_quality(own, scores) for name, own in held_out.items()}
        self.name = min(self.qualities, key=lambda name: self.qualities[name].rmse)
        self.held_out, self._regressor = held_out[self.name], candidates[self.name][1]
        self.predict = self.refit(np.arange(len(shares)))

    def refit(self, rows: NDArray[np.int64]) -> Predictor:
        """Fit the same regressor to the mixtures at these places."""
        predict = self._regressor(self.shares[rows], self._costs[rows])
        return lambda shares: self._centre + self._scale * predict(shares)

    def error_near(self, score: float) -> float:
        """Return the held-out RMSE of the third of the mixtures that are predicted nearest a score.

        A source's loss soars where its share nears 0, and so does the error of its fit there. The
        error over all mixtures would therefore say little about the error at a limit.
        """
        count = max(MIN_NEIGHBOURS, len(self.scores) // 3)
        nearest = np.argsort(abs(self.held_out - score), kind="stable")[:count]
        return float(np.sqrt(np.mean((self.held_out - self.scores)[nearest] ** 2)))
