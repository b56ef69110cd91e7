"""Ask Optuna's samplers for the next candidates of a search.

A proposal is a function of the search and of the losses so far, so replaying a search repeats it.
Optuna works in the unit cube, and `Range.quantile` turns its points into rounded settings.
"""

import json
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from mixlab.errors import MixlabError
from mixlab.files import json_digest
from mixlab.storage import artifact_storage
from mixlab.storage.memo import memoized
from mixlab.study.search import Search, Values

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler

UnitPoint = dict[str, float]
"""Each setting's place in its range, from 0 to 1, by path."""
ADAPTIVE_TRIES, SPREAD_TRIES = 4, 50
"""How often a sampler is asked for each new point, since it may repeat one that was tried."""
TIE = 0.002
"""To the sampler, a loss within this share of the best is as good. The winner is chosen exactly."""


def start_size(search: Search) -> int:
    """Return the number of evenly spread points after which an adaptive sampler begins."""
    return max(4, 2 * len(search.vary), search.round_size)


def values_at(search: Search, point: UnitPoint) -> Values:
    return {path: values.quantile(point[path]) for path, values in search.vary.items()}


def propose(search: Search, tried: Sequence[UnitPoint], losses: Sequence[float]) -> list[UnitPoint]:
    """Return the next round's points, given each earlier point's loss, which may be infinite.

    There are fewer once `trials` is reached, or if the sampler finds no point that is new.
    """
    count = search.round_size if tried else start_size(search)
    count = count if search.is_adaptive else search.size
    if (wanted := min(count, search.size - len(tried))) <= 0:
        return []
    told = _losses_to_tell(losses) if search.is_adaptive else []
    described = search.model_dump(mode="json", include={"vary", "sampler", "seed"})
    name = f"proposals/{json_digest([described, count, tried, told])[:24]}.json"
    # Planning a study that has never run must not write to the store.
    keep = _stored if tried else memoized
    points: list[UnitPoint] = keep(name, lambda: _new_points(search, tried, told, count))
    return points[:wanted]


def _losses_to_tell(losses: Sequence[float]) -> list[float]:
    """Return each loss's gap to the best, coarsely. Return none if every candidate diverged.

    Gaps are rounded to powers of two, which hides the digits that depend on the number of workers.
    They are capped at their median, since very poor runs are chaotic, and would set the scale of
    the sampler's model.
    """
    if not (finite := sorted(filter(math.isfinite, losses))):
        return []
    best, cap = finite[0], finite[min(len(losses) // 2, len(finite) - 1)]

    def level(loss: float) -> float:
        gap = min(loss, cap) - best
        return 2.0 ** round(math.log2(gap)) if gap > TIE * abs(best) else 0.0

    return [level(loss) if math.isfinite(loss) else 2 * level(cap) or 1.0 for loss in losses]


def _stored(name: str, compute: Callable[[], Any]) -> Any:
    """Return the proposal that is in the store, and put it there first if it is not.

    Every machine then replays the same search, whatever its processor and its version of Optuna.
    """
    storage = artifact_storage()
    if storage.read(name) is None:
        with suppress(FileExistsError):
            storage.write(name, json.dumps(compute()), replace=False)
    try:
        return json.loads(storage.read(name) or "")
    except ValueError:
        message = f"{storage.address(name)} is damaged. Delete it, and run the study again."
        raise MixlabError(message) from None


def _new_points(
    search: Search, tried: Sequence[UnitPoint], losses: Sequence[float], count: int
) -> list[UnitPoint]:
    # In a small space a sampler may only repeat itself, and the even spread finds what is left.
    adaptive = islice(_adapt(search, tried, losses), ADAPTIVE_TRIES * count if losses else 0)
    spread = islice(_spread(search), len(tried) + SPREAD_TRIES * count)
    seen, found = {json_digest(values_at(search, point)) for point in tried}, []
    for asked in chain(adaptive, spread):
        point = {path: round(at, 6) for path, at in asked.items()}
        if (digest := json_digest(values_at(search, point))) not in seen:
            seen.add(digest)
            found.append(point)
        if len(found) == count:
            break
    return found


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


def _unit_cube(search: Search) -> "dict[str, BaseDistribution]":
    from optuna.distributions import FloatDistribution

    return {path: FloatDistribution(0, 1) for path in sorted(search.vary)}


def _spread(search: Search) -> Iterator[UnitPoint]:
    """Yield points that depend on no loss, in the same order every time."""
    from optuna.exceptions import ExperimentalWarning
    from optuna.samplers import QMCSampler, RandomSampler

    seed, space = _seed(search.seed), _unit_cube(search)
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        even = QMCSampler(scramble=True, seed=seed)
    # QMCSampler learns the space from a first trial, and would draw that one at random.
    first = [(dict.fromkeys(space, 0.0), 0.0)]
    yield from _ask(RandomSampler(seed) if search.sampler == "random" else even, space, first)


def _adapt(
    search: Search, tried: Sequence[UnitPoint], losses: Sequence[float]
) -> Iterator[UnitPoint]:
    """Yield points that are promising, given the losses and the points yielded before.

    Optuna fits its Gaussian process with torch, which is imported only for a new proposal.
    """
    from optuna.distributions import CategoricalDistribution
    from optuna.samplers import GPSampler, TPESampler

    # Choices have no order, so the sampler gets their numbers as categories.
    sizes = {path: len(each.choices) for path, each in search.vary.items() if each.choices}
    space = _unit_cube(search)
    space |= {path: CategoricalDistribution(range(size)) for path, size in sizes.items()}
    points = (
        at | {path: min(int(at[path] * n), n - 1) for path, n in sizes.items()} for at in tried
    )
    kind = GPSampler if search.sampler == "gp" else TPESampler
    sampler = kind(n_startup_trials=1, seed=_seed(search.seed, len(tried)))
    for asked in _ask(sampler, space, [*zip(points, losses, strict=True)]):
        yield asked | {path: (asked[path] + 0.5) / size for path, size in sizes.items()}
