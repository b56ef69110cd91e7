"""The `tune` section of a study file or of an arm: a grid of candidates, or a search for them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from mixlab.settings import Count, Flag, Settings, Text, Whole, error_at
from mixlab.study.limits import MAX_ARMS
from mixlab.study.random_sweep import Range

TUNING_SEED = 1_000_001
"""The first seed of the trials. It is far from the seeds that studies usually list."""

Axes = dict[str, Annotated[list[Any], Field(min_length=1)]]
Values = dict[str, Any]
"""A candidate's tuned settings, by path."""


class Halving(Settings):
    """Successive halving first trains every candidate on a share of the tokens, and only the best
    on more. Each rung is a complete run with its own whole schedule. `true` takes the defaults, and
    a number is the `factor`."""

    factor: Count = Field(default=3, ge=2, le=16)
    """Each rung has this many times the tokens of the one before, and takes one in this many of its
    candidates."""
    rungs: Count = Field(default=2, ge=2, le=5)
    """The number of lengths. The last is the arm's whole budget."""


def _halving(value: object) -> object:
    if isinstance(value, bool):
        return {} if value else None
    return {"factor": value} if isinstance(value, int) else value


class Search(Settings):
    """The long form of `tune`. A mapping of paths to lists stands for `vary` alone."""

    vary: dict[str, Range] = Field(min_length=1)
    """The values to try, by the path of each setting: a list, or `low` and `high`."""
    trials: Count | None = Field(default=None, le=MAX_ARMS)
    """The most candidates to try in each arm. Raising it keeps the earlier ones. Without it, `vary`
    must have only lists, and every combination is tried."""
    metric: Text | None = None
    """The score that decides, such as `bpb/code` or `dev/accuracy`. The default is bits per byte,
    with the sources weighted as the arm trains on them. An evaluation of a task that is named here
    is used only for tuning, and is not reported."""
    maximize: Flag | None = None
    """Whether a higher `metric` is better. It is needed only if the metric's name does not say."""
    sampler: Literal["gp", "tpe", "qmc", "random"] = "gp"
    """Optuna's sampler. `gp` and `tpe` start with evenly spread points, and then learn from the
    scores. `gp` needs the fewest trials, and `tpe` stays fast with hundreds. `qmc` only spreads
    points evenly and `random` draws them, so these two need just one round."""
    round_size: Count = Field(default=2, le=64)
    """The number of candidates that `gp` or `tpe` proposes at a time, which can then run side by
    side. Changing it changes the later candidates."""
    halving: Annotated[
        Halving | None,
        BeforeValidator(_halving, json_schema_input_type=Halving | bool | int | None),
    ] = None
    """Try the candidates on shorter runs first."""
    seed: Whole = 0
    """The seed of the sampler."""
    seeds: Count = Field(default=1, le=100)
    """The number of tuning seeds on which each candidate is trained. They are none of the study's
    `seeds`."""

    @model_validator(mode="after")
    def _can_be_searched(self) -> Self:
        for path, values in self.vary.items():
            if values.dirichlet:
                message = "`tune` takes a list, or `low` and `high`. Draw mixtures with `random`."
                raise error_at(("vary", path), message)
            if values.choices is None and self.trials is None:
                raise error_at(("vary", path), "a range needs a budget. Add `trials` to `tune`.")
        given = self.model_fields_set
        for key in sorted(given & {"sampler", "round_size", "seed"}) if not self.trials else ():
            raise error_at((key,), "a grid tries every point. Remove this, or add `trials`.")
        if "round_size" in given and not self.is_adaptive:
            raise error_at(("round_size",), "this sampler needs only one round. Remove this.")
        if self.maximize is not None and self.metric is None:
            raise error_at(("maximize",), "this needs a `metric`. Add one, or remove this.")
        return self

    @property
    def size(self) -> int:
        """Return the most candidates that an arm can have."""
        counts = (len(each.choices) if each.choices else MAX_ARMS for each in self.vary.values())
        points = math.prod(counts)
        return min(points, self.trials or points)

    @property
    def is_grid(self) -> bool:
        """Return whether the budget allows every combination, so that no sampler is needed."""
        return self.size == math.prod(len(each.choices or ()) for each in self.vary.values())

    @property
    def is_adaptive(self) -> bool:
        return self.sampler in ("gp", "tpe")

    @property
    def tuning_seeds(self) -> tuple[int, ...]:
        return tuple(range(TUNING_SEED, TUNING_SEED + self.seeds))

    @property
    def divisors(self) -> list[int]:
        """Return what each rung divides the arm's tokens by, for the shortest rung first."""
        if self.halving is None:
            return [1]
        return [self.halving.factor**power for power in reversed(range(self.halving.rungs))]

    @property
    def rung_sizes(self) -> list[int]:
        """Return the most candidates that each rung can have."""
        return [-(-self.size // divisor) for divisor in reversed(self.divisors)]

    def outline(self) -> Iterator[Values]:
        """Yield every point of a grid. For a search, yield points at the ends of the ranges.

        Those have every choice, and for up to three settings every corner of the space.
        """
        ends = {path: _ends(each) for path, each in self.vary.items()}
        if self.is_grid:
            points = itertools.product(*ends.values())
            yield from (dict(zip(ends, point, strict=True)) for point in points)
            return
        for side in (0, -1):
            corner = {path: values[side] for path, values in ends.items()}
            yield from (corner | {path: value} for path in ends for value in ends[path])


def _ends(values: Range) -> list[Any]:
    ends = (values.low or 0.0, values.high or 0.0)
    return values.choices or [int(end) if values.whole else end for end in ends]


_GRID: TypeAdapter[Axes] = TypeAdapter(Axes)


def _tune(value: object) -> object:
    """Tell the two forms apart by their keys, so that an error describes the one that was meant."""
    if value is None or value is False or value == "none":
        return {}
    if isinstance(value, Search):
        return value
    if isinstance(value, Mapping):
        if not value.keys().isdisjoint(Search.model_fields):
            return Search.model_validate(value)
        for path in (path for path, values in value.items() if isinstance(values, Mapping)):
            message = "a range needs a budget. Write `tune: {trials: 12, vary: {PATH: RANGE}}`."
            raise error_at((path,), message)
    return _GRID.validate_python(value)


Tune = Annotated[
    Search | Axes,
    BeforeValidator(_tune, json_schema_input_type=Search | Axes | bool | None),
]
