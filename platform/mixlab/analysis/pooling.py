"""Estimates one noise between seeds for all the arms that are compared with one another.

The model is a two-way analysis of variance: a score is its arm's mean, plus its seed's, plus noise
of one size. The noise is pooled separately over each set of arms that baselines connect.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixlab.analysis.estimates import (
    UNFINISHED,
    Score,
    Scores,
    Seed,
    Variance,
    finite_scores,
    is_lost,
    pair_scores,
)

MIN_ARMS = 3
"""With two arms, the pooled noise is the same as the pair's own."""
UNEQUAL_ALPHA = 0.02
"""The level of each of the three tests for unequal spreads."""

Matrix = NDArray[np.float64]
"""Scores by arm and seed, with NaN where one is missing."""


class NoisePool(NamedTuple):
    """The pooled noise of one metric, over one set of connected arms."""

    rows: Mapping[str, int]
    """Each pooled arm's row of scores. Arms with identical scores share a row."""
    noise: Variance | None = None
    """The variance of one run's score around the model. It is None if nothing can be pooled."""
    unequal: bool = False
    """Whether the arms' spreads look too unequal to be pooled."""
    waiting: bool = False
    """Whether a run that has not ended will still change the noise."""

    def variance_of(self, weights: Mapping[str, float]) -> Variance | None:
        """Return a contrast's variance in one seed, or None if the pool does not cover it."""
        least = 1e-9 * max(map(abs, weights.values()))
        merged: dict[int | None, float] = defaultdict(float)
        for arm, weight in weights.items():
            if abs(weight) > least:
                merged[self.rows.get(arm)] += weight
        squares = sum(weight**2 for weight in merged.values() if abs(weight) > least)
        if self.noise is None or None in merged or not squares:
            return None
        return Variance(squares * self.noise.variance, self.noise.freedom)


def connected_arms(pairs: Iterable[tuple[str, str]]) -> list[list[str]]:
    """Return the sets of arms that these (arm, baseline) pairs join, each with a baseline first."""
    groups: dict[str, list[str]] = {}
    for arm, baseline in pairs:
        ours, theirs = groups.setdefault(baseline, [baseline]), groups.setdefault(arm, [arm])
        if ours is not theirs:
            ours += theirs
            groups |= dict.fromkeys(theirs, ours)
    return list({own[0]: own for own in groups.values()}.values())


def _trainings_of_one_seed(runs: Mapping[Seed, Score]) -> set[str]:
    """Return an arm's training steps, except those that all seeds share, which add no noise."""
    counts = Counter(key for score in runs.values() for key in score.trainings)
    return {key for key, count in counts.items() if count == 1}


def _independent_rows(arms: Mapping[str, Mapping[Seed, Score]]) -> dict[str, int]:
    """Give a row to each arm whose noise is its own.

    Arms that score the same model, or that branch from a phase which some other arm lacks, have
    much of their noise in common. Pooling them all would make the noise look smaller than it is,
    so only the first of them gets a row.
    """
    trainings = {arm: _trainings_of_one_seed(runs) for arm, runs in arms.items()}
    of_all = set.intersection(*trainings.values()) if trainings else set()
    rows: dict[str, int] = {}
    by_scores: dict[Hashable, int] = {}
    taken: set[Hashable] = set()
    for arm, runs in arms.items():
        values = frozenset((seed, score.value) for seed, score in runs.items())
        models = {score.trainings for score in runs.values() if score.trainings}
        own: set[Hashable] = {*models, *(trainings[arm] - of_all)}
        if values in by_scores or taken.isdisjoint(own):
            rows[arm] = by_scores.setdefault(values, len(by_scores))
            taken |= own
    return rows


def _residuals(table: Matrix) -> tuple[Matrix, int]:
    """Fit arms and seeds by least squares, and return the residuals and their degrees of freedom.

    The longer side is eliminated first, so that the system to solve is as small as the shorter.
    """
    if table.shape[0] < table.shape[1]:
        residuals, freedom = _residuals(table.T)
        return residuals.T, freedom
    known = np.isfinite(table).astype(np.float64)
    counts = known.sum(1, keepdims=True)

    def centre(values: Matrix) -> Matrix:
        return np.asarray(known * (values - values.sum(1, keepdims=True) / counts.clip(1)))

    centred = centre(np.nan_to_num(table))
    normal = np.diag(known.sum(0)) - known.T @ (known / counts.clip(1))
    columns, _, rank, _ = np.linalg.lstsq(normal, centred.sum(0), rcond=1e-10)
    freedom = int(known.sum() - np.count_nonzero(counts) - rank)
    return centred - centre(known * columns), freedom


def _fit(table: Matrix) -> tuple[float, int]:
    """Return the residual sum of squares and its degrees of freedom."""
    residuals, freedom = _residuals(table)
    return float(np.square(residuals).sum()), freedom


def _bartlett_p_value(table: Matrix, floor: float) -> float:
    """Test whether the arms' own variances differ. What seeds share makes this test cautious."""
    from scipy.special import chdtrc

    freedoms = np.isfinite(table).sum(1) - 1
    variances = np.nanvar(table, axis=1, ddof=1).clip(floor)
    if not variances.all():
        return 0.0
    statistic = freedoms @ np.log(np.average(variances, weights=freedoms) / variances)
    correction = 1 + ((1 / freedoms).sum() - 1 / freedoms.sum()) / (3 * (len(table) - 1))
    return float(chdtrc(len(table) - 1, max(0, statistic / correction)))


def _is_unequal(table: Matrix, pairs: Sequence[tuple[int, int]], floor: float) -> bool:
    """Return whether the arms' variances differ, one arm is too noisy, or one pair too quiet.

    The last two show as a part of the table that holds too little of its residual sum of squares:
    all the other arms, or that pair. Both are F tests, corrected for the number of candidates. No
    variance counts as less than `floor`, since scores that move in steps tie by chance.
    """
    from scipy.special import betainc

    residuals, freedom = _residuals(table)
    total = float(np.square(residuals).sum())

    def is_too_quiet(part: Matrix, candidates: int) -> bool:
        squares, own = _fit(part)
        share = min(1.0, max(squares, own * floor) / total)
        return 0 < own < freedom and bool(
            betainc(own / 2, (freedom - own) / 2, share) * candidates <= UNEQUAL_ALPHA
        )

    noisiest = np.argmax(np.square(residuals).sum(1) / (np.isfinite(table).sum(1) - 1))
    return (
        _bartlett_p_value(table, floor) <= UNEQUAL_ALPHA
        or is_too_quiet(np.delete(table, noisiest, 0), len(table))
        or any(is_too_quiet(table[list(pair)], len(pairs)) for pair in pairs)
    )


def _is_seeded(runs: Mapping[Seed, Score]) -> bool:
    """Return whether an arm has two seeds that measure something different."""
    return len({score.origin or seed for seed, score in runs.items()}) > 1


def _pool(
    scores: Scores, metric: str, arms: Sequence[str], baselines: Mapping[str, str]
) -> NoisePool:
    if any(is_lost(scores, metric, arm, [UNFINISHED]) for arm in arms):
        return NoisePool({}, waiting=True)
    whole = {a: finite_scores(scores, metric, a) for a in arms if not is_lost(scores, metric, a)}
    rows = _independent_rows({arm: runs for arm, runs in whole.items() if _is_seeded(runs)})
    if (count := len(set(rows.values()))) < MIN_ARMS:
        return NoisePool({})
    # Scores on different text have nothing of their seed in common, so each text gets a column.
    columns: dict[tuple[Seed, str], int] = {}
    cells = {
        (row, columns.setdefault((seed, repr(score.basis)), len(columns))): score.value
        for arm, row in rows.items()
        for seed, score in whole[arm].items()
    }
    table = np.full((count, len(columns)), math.nan)
    for cell, value in cells.items():
        table[cell] = value
    squares, freedom = _fit(table)
    if freedom < 1 or squares <= (1e-9 * np.nanmax(abs(table))) ** 2:
        return NoisePool({})
    compared = ({rows[arm], rows[baselines[arm]]} for arm in rows if baselines.get(arm) in rows)
    pairs = sorted({(min(pair), max(pair)) for pair in compared if len(pair) == 2})
    floor = max(score.least_variance for arm in rows for score in whole[arm].values())
    return NoisePool(rows, Variance(squares / freedom, freedom), _is_unequal(table, pairs, floor))


def noise_pools(scores: Scores, metric: str, baselines: Mapping[str, str]) -> dict[str, NoisePool]:
    """Return the pool of each arm that can be compared with another on this metric."""
    samples = {pair: pair_scores(scores, metric, pair) for pair in baselines.items()}
    pools: dict[str, NoisePool] = {}
    for arms in connected_arms(pair for pair, own in samples.items() if own.rows or own.losses):
        pools |= dict.fromkeys(arms, _pool(scores, metric, arms, baselines))
    return pools
