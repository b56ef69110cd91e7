"""Fits a score to the mixtures that were tried, and proposes the best (RegMix, 2407.01492)."""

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
"""A proposed share is a whole number of these."""


class MixtureScores(NamedTuple):
    metric: str
    sources: list[str]
    shares: Floats
    """A row for each run."""
    scores: Floats
    """NaN where there is none, and infinite for a run that diverged."""
    notes: list[str]


class CrossValidation(BaseModel):
    """Of predictions for mixtures that were held out."""

    rmse: float
    spearman: float | None


class Suggestion(BaseModel):
    metric: str
    shares: dict[str, float]
    proposed: bool
    """False if the fit has not earned a proposal. The shares are then the best tried."""
    next_mixtures: list[dict[str, float]]
    """Without a proposal: untried mixtures that resampled fits take for the best."""
    intervals: dict[str, tuple[float, float]]
    """The middle 95% of the proposals from resampled mixtures."""
    predicted: float
    predicted_interval: tuple[float, float]
    best_tried: dict[str, float]
    """Among those within `max_epochs`, if any is."""
    best_tried_score: float
    rival: dict[str, float] | None = Field(exclude=True)
    """The best tried that is not the proposal itself, brought within `max_epochs`."""
    mixtures: int
    regressor: str
    cross_validation: dict[str, CrossValidation]
    predictions: list[float] = []
    decisions: list[Decision] = []
    study: str = ""
    """A study file that would confirm it."""
    notes: list[str] = []


def _distinct(trials: MixtureScores) -> tuple[Floats, Floats]:
    """Each mixture once, with its mean score, in an order that does not depend on the rows'.

    Seeds of one mixture on both sides of a fold would flatter whatever remembers best. A mixture
    that diverged in any seed is left out, as its other seeds would flatter it.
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


def _held_out(learner: Regressor, shares: Floats, scores: Floats) -> Floats:
    folds, predicted = np.arange(len(shares)) % FOLDS, np.empty(len(shares))
    for fold in np.unique(folds):
        out = folds == fold
        predicted[out] = learner(shares[~out], scores[~out])(shares[out])
    return predicted


def _within(rows: Floats, low: Floats, high: Floats) -> Floats:
    """The nearest mixtures that keep to the bounds."""
    under, over = (rows - high).min(1, keepdims=True), (rows - low).max(1, keepdims=True)
    for _ in range(40):
        middle = (under + over) / 2
        too_much = np.clip(rows - middle, low, high).sum(1, keepdims=True) > 1
        under, over = np.where(too_much, middle, under), np.where(too_much, over, middle)
    return np.asarray(np.clip(rows - over, low, high))


def _lowest(predict: Predictor, tried: Floats, low: Floats, high: Floats, draws: int) -> Floats:
    """Draws ever closer to the best so far, and averages the best of all."""
    draw, best = np.random.default_rng(0), _within(tried, low, high)
    for spread in (0.3, 0.2, 0.1, 0.1, 0.05, 0.03, 0.01):
        around = np.sqrt(best[draw.integers(len(best), size=draws)])
        fresh = draw.normal(around, spread / np.sqrt(tried.shape[1] / 2)).clip(0) ** 2 + 1e-12
        pool = np.r_[best, _within(fresh / fresh.sum(1, keepdims=True), low, high)]
        best = pool[np.argsort(predict(pool), kind="stable")[: draws // 50]]
    return np.asarray(best.mean(0))


def _bounds(
    sources: Sequence[str], shares: Floats, caps: Mapping[str, float]
) -> tuple[Floats, Floats]:
    """No share goes beyond those that were tried, where every fit is a guess."""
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


def _rounded(sources: Sequence[str], shares: Floats) -> dict[str, float]:
    exact = {name: Fraction(round(n * 10**9)) for name, n in zip(sources, shares, strict=True)}
    return {name: parts / PARTS for name, parts in apportion(PARTS, exact).items()}


def _doubt(fit: CrossValidation, gain: float, scores: Floats, sources: int) -> str | None:
    """Why the fit's best mixture is no proposal, if it is none.

    A fit that ranks many held-out mixtures almost rightly also finds an optimum that is flat.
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
    """Those that are furthest from every mixture tried, and from one another."""
    distances = np.array([abs(tried - row).sum(1).min() for row in candidates])
    chosen: list[Floats] = []
    while len(chosen) < NEXT_MIXTURES and distances.max() > 0.02:
        chosen.append(candidates[distances.argmax()])
        distances = np.minimum(distances, abs(candidates - chosen[-1]).sum(1))
    return chosen


def search_mixtures(
    trials: MixtureScores, caps: Mapping[str, float], *, maximize: bool, asked: Floats | None = None
) -> Suggestion:
    """`caps` has the largest share that a source may have, and `asked` mixtures to predict."""
    from scipy.stats import spearmanr

    sources, (shares, scores) = trials.sources, _distinct(trials)
    low, high = _bounds(sources, shares, caps)
    centre, scale = scores.mean(), scores.std() * (-1 if maximize else 1)
    costs = (scores - centre) / scale
    candidates, fits = regressors(shares, costs), {}
    for name, (learner, _) in candidates.items():
        predicted = _held_out(learner, shares, costs)
        rank = spearmanr(predicted, costs).statistic if np.ptp(predicted) else None
        fits[name] = CrossValidation(
            rmse=np.sqrt(np.mean((predicted - costs) ** 2)) * abs(scale), spearman=rank
        )
    learner = candidates[chosen := min(fits, key=lambda name: fits[name].rmse)][1]
    predict = learner(shares, costs)
    proposal = _rounded(sources, _lowest(predict, shares, low, high, 5000))
    allowed = np.asarray((shares <= high + 1e-9).all(1))
    best, *_ = ranked = np.lexsort((costs, ~allowed))
    feasible = _within(shares[ranked], low, high)
    to_beat = costs[best] if allowed[best] else predict(feasible[:1])[0]
    gain = (to_beat - predict(np.array([[*proposal.values()]]))[0]) * abs(scale)
    if doubt := _doubt(fits[chosen], gain, scores, len(sources)):
        proposal = _rounded(sources, shares[best] if allowed[best] else feasible[0])
    row, draw = np.array([[*proposal.values()]]), np.random.default_rng(0)
    resampled = []
    for rows in draw.integers(len(shares), size=(RESAMPLES, len(shares))):
        again = learner(shares[rows], costs[rows])
        resampled.append([*_lowest(again, shares, low, high, 300), centre + scale * again(row)[0]])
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
    rivals = (_rounded(sources, row) for row in feasible)
    untried = _far_apart(np.array(resampled)[:, :-1], shares) if doubt else []
    return Suggestion(
        metric=trials.metric,
        shares=proposal,
        proposed=not doubt,
        next_mixtures=[_rounded(sources, row) for row in untried],
        intervals=dict(zip(sources, intervals, strict=True)),
        predicted=centre + scale * predict(row)[0],
        predicted_interval=of_score.tolist(),
        best_tried=_rounded(sources, shares[best]),
        best_tried_score=scores[best],
        rival=next((rival for rival in rivals if rival != proposal), None),
        mixtures=len(shares),
        regressor=chosen,
        cross_validation=fits,
        predictions=[] if asked is None else (centre + scale * predict(asked)).tolist(),
        notes=notes,
    )
