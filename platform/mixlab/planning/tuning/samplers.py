"""Ask Optuna's samplers for the next candidates of a search.

A proposal is a function of the search and of the losses so far, so replaying a search repeats it.
Optuna works in the unit cube, and `Range.quantile` turns its points into rounded settings.
"""

import warnings
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING

from mixlab.files import json_digest
from mixlab.storage.memo import memoized
from mixlab.study.search import Search, Values

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler

UnitPoint = dict[str, float]
"""Each setting's place in its range, from 0 to just under 1, by path."""
DIGITS = 4  # Coarser than any difference between machines, and finer than the settings' rounding.
MAX_REPEATS = 20
"""How many points that were already tried a sampler may propose for each new one."""


def start_size(search: Search) -> int:
    """Return the number of evenly spread points after which `tpe` begins."""
    return max(4, 2 * len(search.vary), search.round_size)


def values_at(search: Search, point: UnitPoint) -> Values:
    return {path: values.quantile(point[path]) for path, values in search.vary.items()}


def propose(search: Search, tried: Sequence[UnitPoint], losses: Sequence[float]) -> list[UnitPoint]:
    """Return the next round's points, given each earlier point's loss, which may be infinite.

    There are fewer once `trials` is reached, or if the sampler finds no point that is new. The
    answer is kept in the home, so a later replay needs no Optuna, and outlasts an upgrade of it.
    """
    count = search.round_size if tried else start_size(search)
    count = search.size if search.sampler != "tpe" else count
    if (wanted := min(count, search.size - len(tried))) <= 0:
        return []
    described = search.model_dump(mode="json", include={"vary", "sampler", "seed"})
    key = f"search/{json_digest([described, count, tried, [*map(str, losses)]])}"
    return list(memoized(key, lambda: [*islice(_new_points(search, tried, losses, count), count)]))[
        :wanted
    ]


def _new_points(
    search: Search, tried: Sequence[UnitPoint], losses: Sequence[float], count: int
) -> Iterator[UnitPoint]:
    # In a small space TPE may only repeat itself, and the even spread then finds what is left.
    streams = [_tpe(search, tried, losses)] if tried and search.sampler == "tpe" else []
    streams.append(_spread(search))
    most = len(tried) + MAX_REPEATS * count
    seen = {json_digest(values_at(search, point)) for point in tried}
    for asked in chain.from_iterable(islice(stream, most) for stream in streams):
        point = {path: min(round(at, DIGITS), 1 - 10**-DIGITS) for path, at in asked.items()}
        if (digest := json_digest(values_at(search, point))) not in seen:
            seen.add(digest)
            yield point


def _seed(*parts: int) -> int:
    return int(json_digest(parts)[:8], 16)


def _ask(
    sampler: "BaseSampler",
    space: "dict[str, BaseDistribution]",
    told: Sequence[tuple[UnitPoint, float]],
) -> Iterator[UnitPoint]:
    import optuna

    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # It would announce every new study.
    study = optuna.create_study(sampler=sampler)
    optuna.logging.set_verbosity(level)
    for point, loss in told:
        study.add_trial(optuna.create_trial(params=point, distributions=space, value=loss))
    while True:
        yield study.ask(space).params


def _spread(search: Search) -> Iterator[UnitPoint]:
    """Yield points that depend on no loss, in the same order every time."""
    from optuna.distributions import FloatDistribution
    from optuna.exceptions import ExperimentalWarning
    from optuna.samplers import QMCSampler, RandomSampler

    seed = _seed(search.seed)
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        even = QMCSampler(scramble=True, seed=seed)
    space: dict[str, BaseDistribution] = {p: FloatDistribution(0, 1) for p in sorted(search.vary)}
    # QMCSampler learns the space from a first trial, and would draw that one at random.
    first = [(dict.fromkeys(space, 0.0), 0.0)]
    yield from _ask(RandomSampler(seed) if search.sampler == "random" else even, space, first)


def _tpe(
    search: Search, tried: Sequence[UnitPoint], losses: Sequence[float]
) -> Iterator[UnitPoint]:
    from optuna.distributions import CategoricalDistribution, FloatDistribution
    from optuna.samplers import TPESampler

    # Choices have no order, so TPE gets their numbers as categories.
    counts = {path: len(each.choices) for path, each in search.vary.items() if each.choices}
    space: dict[str, BaseDistribution] = {p: FloatDistribution(0, 1) for p in sorted(search.vary)}
    space |= {path: CategoricalDistribution(range(count)) for path, count in counts.items()}
    points = (at | {path: int(at[path] * n) for path, n in counts.items()} for at in tried)
    sampler = TPESampler(n_startup_trials=1, seed=_seed(search.seed, len(tried)))
    for asked in _ask(sampler, space, [*zip(points, losses, strict=True)]):
        yield asked | {path: (asked[path] + 0.5) / count for path, count in counts.items()}
