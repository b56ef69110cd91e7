"""Fits a law to each arm, predicts other runs, and finds the best size for a budget."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from mixlab.analysis.estimates import Score
from mixlab.analysis.scaling.backtests import LEAST_SIZES, log_margins, run_backtests, unit_margin
from mixlab.analysis.scaling.law import (
    FLOPS_PER_PARAMETER,
    LEAST_FOR_TWO_TERMS,
    SAME_RATIO,
    Losses,
    fit_law,
)
from mixlab.errors import InputError
from mixlab.settings import format_count

BUDGETS = (1, 10, 100)
"""The default budgets, as multiples of the FLOPs of the largest run."""
POOR_FIT = 0.03
WIDEST = math.log(1000)


class RunSize(NamedTuple):
    arm: str
    parameters: int
    tokens: int

    def __str__(self) -> str:
        return (
            f"{self.arm} at {format_count(self.parameters)} on {format_count(self.tokens)} tokens"
        )


class ScalingRuns(NamedTuple):
    """One metric's scores in a table or a ladder. Seeds and repeats share an entry."""

    metric: str
    scores: Mapping[RunSize, Sequence[Score]]
    notes: list[str]

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(run.arm for run in self.scores))


class Prediction(BaseModel):
    arm: str
    parameters: int
    tokens: int
    value: float
    low: float | None
    high: float | None


class BestSize(Prediction):
    flops: float


class FittedPoint(BaseModel):
    parameters: int
    tokens: int
    value: float
    """The mean over the seeds."""
    seeds: int
    fitted: float
    backtest: float | None
    """What a law that was fitted to the smaller sizes alone predicted."""


class Law(BaseModel):
    arm: str
    form: Literal["parameters and tokens", "compute"]
    """The first is E + A/N^alpha + B/D^beta, and the second E + A/C^alpha with C = 6ND."""
    E: float
    A: float
    alpha: float
    B: float | None = None
    beta: float | None = None
    sizes: int
    fit_error: float
    backtest_error: float | None
    """Like `fit_error`, this is the root mean square of the relative errors."""
    best: list[BestSize]
    """The best size and tokens for each budget. It is empty if the runs do not show them."""
    points: list[FittedPoint]

    @property
    def formula(self) -> str:
        if self.B is None:
            return f"{self.E:.4g} + {self.A:.4g}/C^{self.alpha:.3f}"
        return f"{self.E:.4g} + {self.A:.4g}/N^{self.alpha:.3f} + {self.B:.4g}/D^{self.beta:.3f}"


class Scaling(BaseModel):
    metric: str
    laws: list[Law]
    predictions: list[Prediction]
    notes: list[str]


def _relative_error(pairs: Sequence[tuple[float, float]]) -> float:
    return math.sqrt(fmean((predicted / value - 1) ** 2 for predicted, value in pairs))


class Forecaster:
    """One arm's law, with the back-tests that give its intervals."""

    def __init__(self, arm: str, seeds: Mapping[RunSize, Sequence[float]]) -> None:
        self.arm, self.seeds = arm, dict(sorted(seeds.items()))
        rows = [(run.parameters, run.tokens, fmean(own)) for run, own in self.seeds.items()]
        self.losses = Losses(*np.array(rows, float).reshape(-1, 3).T)
        if len(sizes := self.losses.sizes) < LEAST_SIZES:
            listed = f" ({' and '.join(map(format_count, sizes))} parameters)" * bool(sizes)
            raise InputError(
                f"the arm {arm!r} has scores at {len(sizes)} size(s){listed}. A law needs three "
                "sizes, and its intervals need four. Add runs of other sizes."
            )
        self.law, self.backtests = fit_law(self.losses), run_backtests(self.losses)
        self._unit = unit_margin(self.backtests, [*self.seeds.values()]) if self.backtests else None

    def covers(self, run: RunSize) -> bool:
        """Return False for tokens that a law of compute alone knows nothing about."""
        usual = self.losses.usual_tokens(np.array([run.parameters], float))[0]
        return self.law.has_two_terms or abs(math.log(run.tokens / usual)) <= math.log(SAME_RATIO)

    def predict(self, run: RunSize) -> Prediction:
        place = np.array([run.parameters], float), np.array([run.tokens], float)
        value, low, high = float(self.law.predict(*place)[0]), None, None
        if self._unit is not None and self.covers(run):
            factor = math.exp(min(WIDEST, log_margins(self.law, self._unit, *place)[0]))
            low, high = value / factor, value * factor
        return Prediction(**run._asdict(), value=value, low=low, high=high)

    def _best(self, budgets: Sequence[float]) -> Iterator[BestSize]:
        for flops in budgets:
            parameters, product = self.law.best_parameters(flops), flops / FLOPS_PER_PARAMETER
            if parameters and 1 <= parameters <= product:
                run = RunSize(self.arm, round(parameters), round(product / parameters))
                yield BestSize(**dict(self.predict(run)), flops=flops)

    def _points(self) -> list[FittedPoint]:
        tested = {
            (parameters, tokens): value
            for hidden, law in self.backtests
            for parameters, tokens, value in zip(*hidden[:2], law.predict(*hidden[:2]), strict=True)
        }
        return [
            FittedPoint(
                parameters=run.parameters,
                tokens=run.tokens,
                value=fmean(own),
                seeds=len(own),
                fitted=self.predict(run).value,
                backtest=tested.get((run.parameters, run.tokens)),
            )
            for run, own in self.seeds.items()
        ]

    def describe(self, budgets: Sequence[float]) -> Law:
        points, (first, *second) = self._points(), self.law.terms
        tested = [(each.backtest, each.value) for each in points if each.backtest is not None]
        return Law(
            arm=self.arm,
            form="parameters and tokens" if second else "compute",
            E=self.law.coefficients[0],
            A=first[0],
            alpha=first[1],
            B=second[0][0] if second else None,
            beta=second[0][1] if second else None,
            sizes=len(self.losses.sizes),
            fit_error=_relative_error([(each.fitted, each.value) for each in points]),
            backtest_error=_relative_error(tested) if tested else None,
            best=list(self._best(budgets)),
            points=points,
        )


def _caveats(law: Law) -> Iterator[str]:
    """Yield what a reader must know before relying on one arm's law."""
    if law.form == "compute":
        yield (
            "Each size has one ratio of tokens to parameters, or too few runs have another, so the "
            "loss is fitted to compute. The best size for a budget needs two ratios that are at "
            f"least {SAME_RATIO} times apart, and {LEAST_FOR_TWO_TERMS} runs."
        )
    elif not law.best:
        yield "The loss falls with only one of size and tokens, so no size is best for a budget."
    ratios = [point.tokens / point.parameters for point in law.points]
    if any(not min(ratios) <= best.tokens / best.parameters <= max(ratios) for best in law.best):
        yield (
            "A best size has tokens per parameter outside the range that was tried, so it is a "
            "guess. Add a ratio near it."
        )
    if law.backtest_error is None:
        yield "Three sizes leave none to test the law on, so intervals need a fourth."
    elif sum(point.backtest is not None for point in law.points) == 1:
        yield "The intervals rest on one back-test, which makes them wide. Add a size or a ratio."
    by_flops = sorted(law.points, key=lambda point: point.parameters * point.tokens)
    if by_flops[-1].value >= by_flops[0].value:
        yield "The score does not fall with compute, so the law does not describe it."
    elif law.fit_error > POOR_FIT:
        yield f"The law misses the runs that it was fitted to by over {POOR_FIT:.0%}."


def _usable(runs: ScalingRuns) -> tuple[dict[str, dict[RunSize, list[float]]], list[str]]:
    """Return the losses by arm and run, and a note on each run that lacks some.

    The seeds that remain when one has diverged are not a fair sample, so they go too.
    """
    losses: dict[str, dict[RunSize, list[float]]] = {arm: {} for arm in runs.arms}
    notes = []
    for run, scores in runs.scores.items():
        values = [score.value for score in scores if math.isfinite(score.value)]
        if values and min(values) <= 0:
            raise InputError(
                f"{runs.metric} is {min(values):g} for {run}, and a law needs a loss above zero. "
                "Choose another with --metric."
            )
        if lost := next((score.lost for score in scores if score.lost), None):
            notes.append(f"{run} was left out, since {lost}.")
            continue
        if blank := len(scores) - len(values):
            notes.append(f"{run} has {blank} run(s) without a score, which were left out.")
        if values:
            losses[run.arm][run] = values
    return losses, notes


def fit_arms(runs: ScalingRuns) -> tuple[dict[str, Forecaster], list[str]]:
    """Return each arm's forecaster, and notes on the runs that were left out."""
    losses, notes = _usable(runs)
    try:
        return {arm: Forecaster(arm, own) for arm, own in losses.items()}, notes
    except InputError as error:
        raise InputError(" ".join([str(error), *notes[:3]])) from None


def forecast(
    runs: ScalingRuns, asked: Sequence[RunSize] = (), budgets: Sequence[float] = ()
) -> tuple[Scaling, list[Forecaster]]:
    """Return the laws with their predictions, and the forecasters that a plot draws."""
    arms, notes = fit_arms(runs)
    largest = max(float(each.losses.flops.max()) for each in arms.values())
    laws = [each.describe(budgets or [largest * n for n in BUDGETS]) for each in arms.values()]
    concerned = defaultdict(list)
    for law in laws:
        for caveat in _caveats(law):
            concerned[caveat].append(law.arm)
    notes += (
        caveat if len(names) == len(laws) else f"{', '.join(names)}: {caveat}"
        for caveat, names in concerned.items()
    )
    for run in (run for run in dict.fromkeys(asked) if not arms[run.arm].covers(run)):
        usual = arms[run.arm].losses.usual_tokens(np.array([run.parameters], float))[0]
        notes.append(
            f"{run} has no interval, and its value is that of any run with its compute. The law "
            f"knows that size only near {format_count(usual)} tokens."
        )
    predictions = [arms[run.arm].predict(run) for run in asked]
    found = Scaling(
        metric=runs.metric, laws=laws, predictions=predictions, notes=[*runs.notes, *notes]
    )
    return found, list(arms.values())
