"""Tests by permutation whether the slopes of many tasks together are more than noise.

The test follows Petty et al. (arXiv 2409.04556). All tasks are scored on the same models, so a
setting's values are shuffled within each seed in the same way for every task. Shuffling each task
separately would give false positives.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from mixlab.analysis.design import Sweep
from mixlab.analysis.estimates import Scores, pair_scores, seed_order

SHUFFLES = 9_999
MIN_TASKS = 3
_SHUFFLES_PER_BATCH = 1_111


class Statistic(BaseModel):
    value: float
    p_value: float


class PermutationTest(BaseModel):
    suite: str
    arm: str | None
    setting: str
    tasks: int
    seeds: int
    mean: Statistic
    """This test is two-sided.

    The other two ask whether the value is larger than under shuffling.
    """
    variance: Statistic
    upper_quartile: Statistic


def _statistics(slopes: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.stack([slopes.mean(-1), slopes.var(-1, ddof=1), np.quantile(slopes, 0.75, -1)], -1)


def permutation_test(
    scores: Scores, suite: str, metrics: Sequence[str], line: Sweep
) -> PermutationTest | None:
    """Test the slopes of a suite's tasks along one sweep, or return None if that is impossible.

    The test uses the tasks that some seed has in every arm, and the seeds that have all of those
    tasks. There is no test if a run has lost its scores, since the other seeds would be biased.
    """
    cells = defaultdict(list)
    for place, cell in enumerate(line.cells):
        cells[cell].append(place)
    if len(cells) == len(line.arms):
        return None
    samples = [pair_scores(scores, metric, line.arms) for metric in metrics]
    tasks = [sample.rows for sample in samples if sample.rows]
    if len(tasks) < MIN_TASKS or any(sample.losses for sample in samples):
        return None
    if not (seeds := sorted(set.intersection(*map(set, tasks)), key=seed_order)):
        return None
    table = np.array([[[score.value for score in task[seed]] for seed in seeds] for task in tasks])
    table = (table - table[..., :1]).reshape(len(tasks), -1).T / len(seeds)
    weights, rng = np.tile(line.weights, (len(seeds), 1)), np.random.default_rng(0)
    seen, reached = _statistics(weights.ravel() @ table), np.ones(3)
    threshold = np.array([abs(seen[0]), *seen[1:]])
    for _ in range(SHUFFLES // _SHUFFLES_PER_BATCH):
        shuffled = np.tile(weights, (_SHUFFLES_PER_BATCH, 1, 1))
        for places in cells.values():
            shuffled[..., places] = rng.permuted(shuffled[..., places], axis=-1)
        null = _statistics(shuffled.reshape(_SHUFFLES_PER_BATCH, -1) @ table)
        null[:, 0] = abs(null[:, 0])
        scale = abs(null).max(0)
        reached += (null >= threshold - 1e-9 * scale).sum(0)
    mean, variance, quartile = (
        Statistic(value=value, p_value=count / (SHUFFLES + 1))
        for value, count in zip(seen, reached, strict=True)
    )
    return PermutationTest(
        suite=suite,
        arm=line.group,
        setting=line.setting,
        tasks=len(tasks),
        seeds=len(seeds),
        mean=mean,
        variance=variance,
        upper_quartile=quartile,
    )
