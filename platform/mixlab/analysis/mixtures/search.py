"""Proposes the mixture with the best predicted score among those that keep to the limits.

The method follows RegMix (arXiv 2407.01492), with one fit for each metric.
"""

import math
from collections.abc import Mapping

import numpy as np

from mixlab.analysis.mixtures.fits import (
    MetricFit,
    MixtureScores,
    Scores,
    fit_quality,
    mean_by_mixture,
)
from mixlab.analysis.mixtures.limits import excess, find_bounds, limit_notes, unmet_limits
from mixlab.analysis.mixtures.regressors import Floats, Predictor
from mixlab.analysis.mixtures.simplex import (
    PARTS,
    best_candidates,
    far_apart,
    project,
    round_shares,
    share_bounds,
)
from mixlab.analysis.mixtures.suggestion import CrossValidation, Suggestion, TargetFit
from mixlab.analysis.mixtures.targets import MixtureTargets
from mixlab.errors import InputError

RESAMPLES = 100

Shares = dict[str, float]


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


def _predict(predictors: Mapping[str, Predictor], rows: Floats) -> Scores:
    return {metric: predict(rows) for metric, predict in predictors.items()}


def _interval(values: Floats) -> tuple[float, float]:
    low, high = np.quantile(values, [0.025, 0.975]).tolist()
    return low, high


class _MixtureSearch:
    """The fits of all the targets' metrics, and the bounds that a proposal must keep to."""

    def __init__(
        self,
        trials: MixtureScores,
        targets: MixtureTargets,
        caps: Mapping[str, float],
        present: Shares | None,
    ) -> None:
        self.sources, self.targets = trials.sources, targets
        self.shares, self.scores = mean_by_mixture(trials)
        self.low, self.high = share_bounds(self.sources, self.shares, caps)
        untried = [name for name, n in (present or {}).items() if n and name not in self.sources]
        self.present = None if present is None or untried else self.row(present)
        if self.present is None and any(limit.fraction is not None for limit in targets.limits):
            raise InputError(
                f"the present mixture has {untried[0]}, which no run trained on, so its scores "
                "cannot be predicted. Give the limits as numbers."
                if untried
                else "a limit refers to the present mixture. Give it with --present SOURCE=SHARE."
            )
        self.fits = {
            metric: MetricFit(self.shares, scores, maximize=targets.is_maximized(metric))
            for metric, scores in self.scores.items()
        }
        self.predictors = {metric: fit.predict for metric, fit in self.fits.items()}
        held_out = {metric: fit.held_out for metric, fit in self.fits.items()}
        # The metrics' errors are correlated, so the weighted score's own error is measured.
        self.quality = fit_quality(self.score(held_out), self.score(self.scores))
        self.present_scores = {} if self.present is None else self.scores_at(self.present)
        known = {metric: float(own[0]) for metric, own in self.present_scores.items()}
        self.bounds = find_bounds(targets.limits, self.fits, known)

    def row(self, shares: Shares) -> Floats:
        return np.array([[shares.get(name, 0) for name in self.sources]], dtype=float)

    def predict(self, rows: Floats) -> Scores:
        return _predict(self.predictors, rows)

    def scores_at(self, row: Floats) -> Scores:
        """Return a mixture's measured scores if it was tried, and otherwise its predicted ones."""
        same = np.flatnonzero(abs(self.shares - row).max(1) < 0.5 / PARTS)[:1]
        return {m: own[same] for m, own in self.scores.items()} if len(same) else self.predict(row)

    def score(self, scores: Scores) -> Floats:
        weights = self.targets.weights
        return np.asarray(sum(weight * scores[metric] for metric, weight in weights.items()))

    def cost(self, scores: Scores) -> Floats:
        return -self.score(scores) if self.targets.maximize else self.score(scores)

    def candidates(self, predictors: Mapping[str, Predictor], draws: int) -> Floats:
        def rank(rows: Floats) -> Floats:
            scores = _predict(predictors, rows)
            outside = excess(self.bounds, scores, predicted=True)
            return rows[np.lexsort((self.cost(scores), outside))]

        return best_candidates(rank, self.shares, self.low, self.high, draws)

    def optimum(self) -> tuple[Shares, bool]:
        """Return the best mixture and True, or else the nearest to the limits and False.

        The mean of the best candidates is the steadiest choice, but it or its rounding may miss a
        limit that they all meet.
        """
        found = self.candidates(self.predictors, 5000)
        rounded = [round_shares(self.sources, row) for row in (found.mean(0), *found)]
        rows = np.vstack([self.row(each) for each in rounded])
        outside = excess(self.bounds, self.predict(rows), predicted=True)
        return rounded[int(outside.argmin())], bool(outside.min() == 0)

    def resample(self, chosen: Floats) -> tuple[Floats, Scores]:
        """Return each bootstrap fit's optimum, and its predictions for the chosen mixture."""
        rng, count, optima, scores = np.random.default_rng(0), len(self.shares), [], []
        for rows in rng.integers(count, size=(RESAMPLES, count)):
            again = {metric: fit.refit(rows) for metric, fit in self.fits.items()}
            optima.append(self.candidates(again, 300).mean(0))
            scores.append(_predict(again, chosen))
        return np.array(optima), {m: np.hstack([own[m] for own in scores]) for m in self.fits}

    def share_notes(self, chosen: Shares) -> list[str]:
        notes = []
        for name, most, tried in zip(self.sources, self.high, self.shares.max(0), strict=True):
            if 0 < most < 1 and chosen[name] >= most - 1.5 / PARTS:
                why = "max_epochs allows" if most < tried else "was tried"
                notes.append(f"{name} has the largest share that {why}. More may be better.")
        return notes

    def present_notes(self, chosen: Floats, *, proposed: bool) -> list[str]:
        """Say how a proposal compares with the present mixture, and how sure that is.

        The best mixture tried gets no such claim, since it was picked for a score that had luck.
        """
        if self.present is None:
            return []
        if abs(self.present - chosen).max() < 0.5 / PARTS:
            return ["These shares are those of the present mixture."]
        gain = (self.cost(self.predict(self.present)) - self.cost(self.predict(chosen)))[0]
        error = math.sqrt(2) * self.quality.rmse  # Both predictions have the fit's error.
        notes = [
            f"It is predicted to score {abs(gain):.3g} {'better' if gain > 0 else 'worse'} than "
            f"the present mixture, which is {'beyond' if abs(gain) > error else 'within'} the "
            f"error of {error:.3g} that such a difference has."
        ] * proposed
        missed = [b.metric for b in self.bounds if b.slack(self.present_scores)[0] < 0]
        if missed:
            notes.append(f"The present mixture misses the limit on {' and '.join(missed)}.")
        least, most = self.shares.min(0) - 1e-9, self.shares.max(0) + 1e-9
        if ((self.present < least) | (self.present > most)).any():
            notes.append(
                "The present mixture has a share outside the range that was tried, so its "
                "predicted scores may be far off."
            )
        return notes

    def target_fits(
        self, chosen: Floats, resampled: Scores, best: int, asked: Floats | None
    ) -> list[TargetFit]:
        found = []
        for metric, fit in self.fits.items():
            own = [bound for bound in self.bounds if bound.metric == metric]
            values = {bound.is_upper: bound.value for bound in own}
            found.append(
                TargetFit(
                    metric=metric,
                    weight=self.targets.weights.get(metric, 0),
                    at_most=values.get(True),
                    at_least=values.get(False),
                    margin=max((bound.margin for bound in own), default=None),
                    predicted=fit.predict(chosen)[0],
                    predicted_interval=_interval(resampled[metric]),
                    best_tried=fit.scores[best],
                    present=self.present_scores[metric][0] if self.present_scores else None,
                    regressor=fit.name,
                    cross_validation=fit.qualities,
                    predictions=[] if asked is None else fit.predict(asked).tolist(),
                )
            )
        return found


def _left_out_notes(trials: MixtureScores) -> list[str]:
    table, notes = np.array([*trials.scores.values()]), []
    if unknown := np.count_nonzero(np.isnan(table).any(0)):
        lacking = " or no ".join(m for m, own in trials.scores.items() if np.isnan(own).any())
        notes.append(f"{unknown:,} run(s) have no {lacking} and were left out.")
    if diverged := np.count_nonzero(np.isinf(table).any(0)):
        notes.append(f"{diverged:,} run(s) diverged, and their mixtures were left out.")
    return notes


def search_mixtures(
    trials: MixtureScores,
    targets: MixtureTargets,
    caps: Mapping[str, float],
    present: Shares | None = None,
    asked: Floats | None = None,
) -> Suggestion:
    """Return the mixture that the fits prefer, or the best one tried if they cannot be trusted.

    `caps` has each source's largest allowed share, and `asked` has mixtures to predict a score for.
    Raises InputError if no mixture is known or predicted to meet the limits.
    """
    search = _MixtureSearch(trials, targets, caps, present)
    sources, shares, bounds, quality = trials.sources, search.shares, search.bounds, search.quality
    # A mixture that repeats a source too often is moved within the caps, and then only predicted.
    allowed = np.asarray((shares <= search.high + 1e-9).all(1))
    moved = np.where(allowed[:, None], shares, project(shares, search.low, search.high))
    costs, guesses = search.cost(search.scores), search.predict(moved)
    measured = excess(bounds, search.scores, predicted=False)
    outside = np.where(allowed, measured, excess(bounds, guesses, predicted=True))
    best, *_ = ranked = np.lexsort((costs, ~allowed, outside))

    chosen, meets_limits = search.optimum()
    predicted = search.predict(search.row(chosen))
    if not meets_limits and outside[best]:
        raise unmet_limits(bounds, chosen, predicted)
    gain = (costs if allowed[best] else search.cost(guesses))[best] - search.cost(predicted)[0]
    doubt = _reason_to_distrust(quality, gain, costs, len(sources))
    if bounds and not (meets_limits and gain >= -quality.rmse):
        doubt = "no better mixture is predicted to meet the limits by more than the fits' errors"
    notes = [*trials.notes, *_left_out_notes(trials)]
    if outside[best]:
        doubt = None
        notes.append(
            "No mixture that was tried meets the limits, so the proposal rests on the fits alone."
        )
    elif doubt:
        chosen = round_shares(sources, moved[best])
        notes.append(
            f"There is no proposal, since {doubt}. The shares are those of the best mixture tried"
            f"{' that meets the limits' * bool(bounds)}"
            f"{'' if allowed[best] else ', brought within max_epochs'}. Draw more mixtures, about "
            f"{max(2 * len(shares), 10 * len(sources)):,} in all, or run more seeds of each."
        )
    predicted = search.predict(row := search.row(chosen))
    notes += search.share_notes(chosen) + limit_notes(bounds, predicted)
    notes += search.present_notes(row, proposed=not doubt)

    optima, resampled = search.resample(row)
    ends = np.round(np.quantile(optima, [0.025, 0.975], axis=0).T * PARTS) / PARTS
    rivals = (round_shares(sources, each) for each in moved[ranked])
    untried = far_apart(optima, shares) if doubt else []
    only = search.fits[targets.formula] if len(targets.weights) == 1 else None
    return Suggestion(
        metric=targets.formula,
        shares=chosen,
        proposed=not doubt,
        next_mixtures=[round_shares(sources, each) for each in untried],
        intervals=dict(zip(sources, ends.tolist(), strict=True)),
        predicted=search.score(predicted)[0],
        predicted_interval=_interval(search.score(resampled)),
        best_tried=round_shares(sources, shares[best]),
        best_tried_score=search.score(search.scores)[best],
        rival=next((rival for rival in rivals if rival != chosen), None),
        present=present,
        present_score=search.score(search.present_scores)[0] if search.present_scores else None,
        targets=search.target_fits(row, resampled, int(best), asked),
        mixtures=len(shares),
        regressor=only.name if only else "weighted",
        cross_validation=only.qualities if only else {"weighted": quality},
        predictions=[] if asked is None else search.score(search.predict(asked)).tolist(),
        notes=notes,
    )
