"""Fits a score to the data mixtures that were tried, and proposes the best mixture.

The method follows RegMix (arXiv 2407.01492).
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from mixlab.analysis.decisions import Decision
from mixlab.analysis.regressors import Floats, Predictor, Regressor, regressors
from mixlab.data.mixture import apportion
from mixlab.errors import InputError

FOLDS = 5
RESAMPLES = 100
MIN_MIXTURES = 4
NEXT_MIXTURES = 4
PARTS = 1000
"""Proposed shares are multiples of 1 / PARTS."""


class MixtureScores(NamedTuple):
    metric: str
    sources: list[str]
    shares: Floats
    """The mixtures, as [runs, sources]."""
    scores: Floats
    """Each run's score. It is NaN if there is none, and infinite if the run diverged."""
    notes: list[str]


class CrossValidation(BaseModel):
    """The quality of a regressor's predictions for held-out mixtures."""

    rmse: float
    spearman: float | None


class Suggestion(BaseModel):
    metric: str
    shares: dict[str, float]
    proposed: bool
    """This is False if the fit is too poor for a proposal. The shares are then the best tried."""
    next_mixtures: list[dict[str, float]]
    """If there is no proposal, these are untried mixtures that bootstrap fits take for the best."""
    intervals: dict[str, tuple[float, float]]
    """The middle 95% of each share over the bootstrap fits' proposals."""
    predicted: float
    predicted_interval: tuple[float, float]
    best_tried: dict[str, float]
    """The best mixture tried, among those within `max_epochs` if there are any."""
    best_tried_score: float
    rival: dict[str, float] | None = Field(exclude=True)
    """The best mixture tried that is not the proposal, brought within `max_epochs`."""
    mixtures: int
    regressor: str
    cross_validation: dict[str, CrossValidation]
    predictions: list[float] = []
    decisions: list[Decision] = []
    study: str = ""
    """The text of a study file that would confirm the proposal."""
    notes: list[str] = []


def _mean_by_mixture(trials: MixtureScores) -> tuple[Floats, Floats]:
    """Return each mixture once with its mean score, in an order independent of the input's.

    If seeds of one mixture lay on both sides of a fold, cross-validation would reward memorizing. A
    mixture that diverged in any seed is left out, because its other seeds would overrate it.
    """
    _, mixture = np.unique(trials.shares.round(9), axis=0, return_inverse=True)
    unstable = np.isin(mixture.ravel(), mixture.ravel()[np.isinf(trials.scores)])
    known = np.isfinite(trials.scores) & ~unstable
    shares, owners = np.unique(trials.shares[known].round(9), axis=0, return_inverse=True)
    if len(shares) < (least := max(MIN_MIXTURES, len(trials.sources) + 2)):
        raise InputError(
            f"{len(shares)} distinct mixture(s) have a {trials.metric}, and a fit to "
            f"{len(trials.sources)} sources takes at least {least}. Run more: a study's `random` "
            "draws them from a `dirichlet`."
        )
    scores = np.bincount(owners.ravel(), trials.scores[known]) / np.bincount(owners.ravel())
    if np.ptp(scores) == 0:
        raise InputError(f"{trials.metric} is the same for every mixture. Choose another metric.")
    order = np.random.default_rng(0).permutation(len(shares))
    return shares[order], scores[order]


def _cross_validate(regressor: Regressor, shares: Floats, scores: Floats) -> Floats:
    """Return the cross-validated prediction for each mixture."""
    folds, predicted = np.arange(len(shares)) % FOLDS, np.empty(len(shares))
    for fold in np.unique(folds):
        out = folds == fold
        predicted[out] = regressor(shares[~out], scores[~out])(shares[out])
    return predicted


def _project(rows: Floats, low: Floats, high: Floats) -> Floats:
    """Project each row onto the mixtures whose shares lie within the bounds."""
    under, over = (rows - high).min(1, keepdims=True), (rows - low).max(1, keepdims=True)
    for _ in range(40):
        middle = (under + over) / 2
        too_much = np.clip(rows - middle, low, high).sum(1, keepdims=True) > 1
        under, over = np.where(too_much, middle, under), np.where(too_much, over, middle)
    return np.asarray(np.clip(rows - over, low, high))


def _minimize(predict: Predictor, tried: Floats, low: Floats, high: Floats, draws: int) -> Floats:
    """Minimize the prediction by a narrowing random search, and average the best candidates."""
    rng, best = np.random.default_rng(0), _project(tried, low, high)
    for spread in (0.3, 0.2, 0.1, 0.1, 0.05, 0.03, 0.01):
        around = np.sqrt(best[rng.integers(len(best), size=draws)])
        fresh = rng.normal(around, spread / np.sqrt(tried.shape[1] / 2)).clip(0) ** 2 + 1e-12
        pool = np.r_[best, _project(fresh / fresh.sum(1, keepdims=True), low, high)]
        best = pool[np.argsort(predict(pool), kind="stable")[: draws // 50]]
    return np.asarray(best.mean(0))


def _bounds(
    sources: Sequence[str], shares: Floats, caps: Mapping[str, float]
) -> tuple[Floats, Floats]:
    """Return each source's lowest and highest share, so that no fit has to extrapolate."""
    allowed = (
        np.floor(np.array([min(1, caps.get(name, 1)) for name in sources]) * PARTS + 1e-6) / PARTS
    )
    high = np.minimum(np.ceil(shares.max(0) * PARTS - 1e-6) / PARTS, allowed)
    if high.sum() < 1 - 1e-9:
        within = "" if allowed.sum() < 1 else " with shares no larger than those that were tried"
        raise InputError(
            f"no mixture stays within max_epochs{within}: the sources can fill only "
            f"{high.sum():.1%} of the tokens. Lower the tokens, or raise max_epochs."
        )
    return np.minimum(shares.min(0), high), high


def _round_shares(sources: Sequence[str], shares: Floats) -> dict[str, float]:
    exact = {name: Fraction(round(n * 10**9)) for name, n in zip(sources, shares, strict=True)}
    return {name: parts / PARTS for name, parts in apportion(PARTS, exact).items()}


def _reason_to_distrust(
    fit: CrossValidation, gain: float, scores: Floats, sources: int
) -> str | None:
    """Return the reason not to propose the fit's best mixture, or None if there is none.

    A fit that ranks many held-out mixtures almost correctly is trusted even if its optimum is flat.
    """
    if len(scores) >= 5 * sources + 5 and (fit.spearman or 0) >= 0.9:
        return None
    if fit.rmse > 0.8 * scores.std():
        return "the fit predicts held-out mixtures little better than their mean does"
    if gain <= fit.rmse:
        return (
            f"the predicted gain of {max(gain, 0):.3g} is within the fit's error of {fit.rmse:.3g}"
        )
    return None


def _far_apart(candidates: Floats, tried: Floats) -> list[Floats]:
    """Pick the candidates that are furthest from every mixture tried and from one another."""
    distances = np.array([abs(tried - row).sum(1).min() for row in candidates])
    chosen: list[Floats] = []
    while len(chosen) < NEXT_MIXTURES and distances.max() > 0.02:
        chosen.append(candidates[distances.argmax()])
        distances = np.minimum(distances, abs(candidates - chosen[-1]).sum(1))
    return chosen


def search_mixtures(
    trials: MixtureScores, caps: Mapping[str, float], *, maximize: bool, asked: Floats | None = None
) -> Suggestion:
    """Fit the regressor that cross-validates best, and return the mixture that it prefers.

    `caps` has each source's largest allowed share, and `asked` has mixtures to predict a score for.
    """
    from scipy.stats import spearmanr

    sources, (shares, scores) = trials.sources, _mean_by_mixture(trials)
    low, high = _bounds(sources, shares, caps)
    centre, scale = scores.mean(), scores.std() * (-1 if maximize else 1)
    costs = (scores - centre) / scale
    candidates, fits = regressors(shares, costs), {}
    for name, (regressor, _) in candidates.items():
        predicted = _cross_validate(regressor, shares, costs)
        rank = spearmanr(predicted, costs).statistic if np.ptp(predicted) else None
        fits[name] = CrossValidation(
            rmse=np.sqrt(np.mean((predicted - costs) ** 2)) * abs(scale), spearman=rank
        )
    regressor = candidates[chosen := min(fits, key=lambda name: fits[name].rmse)][1]
    predict = regressor(shares, costs)
    proposal = _round_shares(sources, _minimize(predict, shares, low, high, 5000))
    allowed = np.asarray((shares <= high + 1e-9).all(1))
    best, *_ = ranked = np.lexsort((costs, ~allowed))
    feasible = _project(shares[ranked], low, high)
    to_beat = costs[best] if allowed[best] else predict(feasible[:1])[0]
    gain = (to_beat - predict(np.array([[*proposal.values()]]))[0]) * abs(scale)
    if doubt := _reason_to_distrust(fits[chosen], gain, scores, len(sources)):
        proposal = _round_shares(sources, shares[best] if allowed[best] else feasible[0])
    row, rng = np.array([[*proposal.values()]]), np.random.default_rng(0)
    resampled = []
    for rows in rng.integers(len(shares), size=(RESAMPLES, len(shares))):
        again = regressor(shares[rows], costs[rows])
        resampled.append(
            [*_minimize(again, shares, low, high, 300), centre + scale * again(row)[0]]
        )
    *ends, of_score = np.quantile(resampled, [0.025, 0.975], axis=0).T
    intervals = (np.round(np.array(ends) * PARTS) / PARTS).tolist()

    notes = list(trials.notes)
    if unknown := np.count_nonzero(np.isnan(trials.scores)):
        notes.append(f"{unknown:,} run(s) have no {trials.metric} and were left out.")
    if diverged := np.count_nonzero(np.isinf(trials.scores)):
        notes.append(f"{diverged:,} run(s) diverged, and their mixtures were left out.")
    if doubt:
        notes.append(
            f"There is no proposal, since {doubt}. The shares are those of the best mixture tried"
            f"{'' if allowed[best] else ', brought within max_epochs'}. Draw more mixtures, about "
            f"{max(2 * len(shares), 10 * len(sources)):,} in all, or run more seeds of each."
        )
    for name, most, tried in zip(sources, high, shares.max(0), strict=True):
        if 0 < most < 1 and proposal[name] >= most - 1.5 / PARTS:
            why = "max_epochs allows" if most < tried else "was tried"
            notes.append(f"{name} has the largest share that {why}. More may be better.")
    rivals = (_round_shares(sources, row) for row in feasible)
    untried = _far_apart(np.array(resampled)[:, :-1], shares) if doubt else []
    return Suggestion(
        metric=trials.metric,
        shares=proposal,
        proposed=not doubt,
        next_mixtures=[_round_shares(sources, row) for row in untried],
        intervals=dict(zip(sources, intervals, strict=True)),
        predicted=centre + scale * predict(row)[0],
        predicted_interval=of_score.tolist(),
        best_tried=_round_shares(sources, shares[best]),
        best_tried_score=scores[best],
        rival=next((rival for rival in rivals if rival != proposal), None),
        mixtures=len(shares),
        regressor=chosen,
        cross_validation=fits,
        predictions=[] if asked is None else (centre + scale * predict(asked)).tolist(),
        notes=notes,
    )
