"""Random hyperparameter sweeps: the `random` section of a study file.

A drawn value depends only on the sweep's seed, the setting's path and the number of the draw.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from mixlab.data.mixture import apportion
from mixlab.files import json_digest
from mixlab.settings import Count, Flag, Real, Settings, Whole, count_or_real, error_at
from mixlab.study.limits import count_values

Bound = Annotated[Real, BeforeValidator(count_or_real)]


def _uniform(*key: object) -> float:
    """Hash the key to a number that is uniform in [0, 1)."""
    return int(json_digest(list(key))[:13], 16) / 2**52


class Range(Settings):
    """The distribution that one setting is drawn from. A bare list stands for `choices`."""

    choices: Annotated[list[Any], Field(min_length=1)] | None = None
    """A list of equally likely values, in place of `low` and `high`."""
    dirichlet: dict[str, Annotated[Real, Field(ge=1e-6, le=1e6)]] | None = Field(
        default=None, min_length=2
    )
    """Each source's concentration in a Dirichlet distribution over `mixture.shares`. All ones makes
    every mixture equally likely, and smaller numbers give more uneven mixtures. Shares are rounded
    to hundredths."""
    low: Bound | None = None
    """The smallest value. Drawn numbers are rounded to three significant digits of the range."""
    high: Bound | None = None
    """The largest value."""
    log: Flag = False
    """Whether to draw uniformly on a log scale, as suits a learning rate."""
    whole: Flag = False
    """Whether to draw whole numbers."""

    @model_validator(mode="before")
    @classmethod
    def _bare_list(cls, value: Any) -> Any:
        return {"choices": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.choices is not None or self.dirichlet is not None:
            if len(self.model_fields_set) > 1:
                raise ValueError("give `choices`, `dirichlet`, or `low` and `high`, but only one.")
        elif self.low is None or self.high is None or not -1e15 < self.low < self.high < 1e15:
            raise ValueError("give a list of choices, or a `low` that is below a `high`.")
        elif self.log and self.low <= 0:
            raise error_at(("low",), "with `log`, it must be above 0.")
        elif self.whole and not (self.low.is_integer() and self.high.is_integer()):
            raise error_at(("whole",), "`low` and `high` must then be whole numbers.")
        return self

    @property
    def cost(self) -> int:
        """Return the most values that one draw can hold, for the planning budget."""
        return max(map(count_values, self.choices or [self.dirichlet]))

    def draw(self, *key: object) -> Any:
        """Return the value that this key draws."""
        if self.dirichlet is None:
            return self.quantile(_uniform(*key))
        from scipy.special import gammaincinv

        # Gamma(a) is Gamma(a + 1) x U^(1/a), whose logarithm does not underflow for a small a.
        logs = {
            name: math.log(gammaincinv(a + 1, _uniform(*key, name, 0) or 0.5))
            + math.log1p(-_uniform(*key, name, 1)) / a
            for name, a in self.dirichlet.items()
        }
        most = max(logs.values())
        weights = {name: Fraction(math.exp(x - most)) for name, x in logs.items()}
        return {name: parts / 100 for name, parts in apportion(100, weights).items()}

    def quantile(self, share: float) -> Any:
        """Return the quantile of the distribution at `share`, which is from 0 to 1."""
        if self.choices is not None:
            return self.choices[min(int(share * len(self.choices)), len(self.choices) - 1)]
        assert self.low is not None
        assert self.high is not None
        low, high = self.low, self.high + self.whole
        value = low ** (1 - share) * high**share if self.log else low + share * (high - low)
        if self.whole:
            return int(min(max(math.floor(value), low), self.high))
        scale = min(value, high - low) if self.log else high - low
        return min(max(round(value, 2 - math.floor(math.log10(scale))), low), high)


class Draws(Settings):
    """A random sweep. Each drawn point is crossed with `vary` and `arms`.

    The first point is the baseline.
    """

    draws: Count
    """The number of distinct points to draw. Raising it keeps the earlier points."""
    vary: dict[str, Range] = Field(min_length=1, max_length=32)
    """The distribution to draw from, by the path of each setting."""
    seed: Whole = 0
    """The seed of the sweep itself. The runs' seeds are set by `seeds`."""

    @property
    def cost(self) -> int:
        """Return the most values that one point can hold, for the planning budget."""
        return sum(each.cost for each in self.vary.values())

    def points(self, attempts: int) -> Iterator[dict[str, Any]]:
        """Yield distinct points, until there are `draws` of them or the attempts are used up."""
        seen: set[str] = set()
        for number in range(attempts):
            point = {path: each.draw(self.seed, path, number) for path, each in self.vary.items()}
            if (digest := json_digest(point)) not in seen:
                seen.add(digest)
                yield point
                if len(seen) == self.draws:
                    return
