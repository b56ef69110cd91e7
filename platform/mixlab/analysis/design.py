"""Finds the sweeps and grids among a study's arms, and each arm's weight in their contrasts."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixlab.settings import count_or_real

MAX_LEVELS = 50


class DesignPoint(NamedTuple):
    """One arm, with the values that it has for the varied settings."""

    name: str
    group: str | None
    """The named arm whose variations include this point."""
    varied: Mapping[str, Any]
    logarithmic: Collection[str] = ()
    """The settings that were drawn log-uniformly."""


class Regression(NamedTuple):
    """A least-squares fit to mean scores. Arms with the same regressors share one row."""

    groups: list[int]
    """Each arm's row of the design matrix."""
    design: NDArray[np.float64]
    solver: NDArray[np.float64]
    """The pseudo-inverse of the design matrix."""
    slope: NDArray[np.float64]
    """Each row's weight in the slope."""

    @property
    def freedom(self) -> int:
        """The residuals' degrees of freedom."""
        return len(self.design) - round(float(np.trace(self.solver @ self.design)))

    def residuals(self, scores: Sequence[float]) -> NDArray[np.float64]:
        means = np.bincount(self.groups, scores) / np.bincount(self.groups)
        return np.asarray(means - self.design @ (self.solver @ means))


class Sweep(NamedTuple):
    """The points of one named arm along one numeric setting."""

    group: str | None
    setting: str
    arms: list[str]
    values: list[float]
    weights: list[float]
    """The weight of each arm's score in the slope."""
    cells: list[str]
    """Each arm's values of the other settings, as text."""
    logarithmic: bool
    """Whether the slope is on log10 of the values."""
    crossed: bool
    """Whether each value was tried with every combination of the other settings."""
    regression: Regression


class Contrast(NamedTuple):
    """A grid's main effect (one value against its setting's first) or a two-way interaction."""

    values: dict[str, str]
    against: dict[str, str]
    weights: dict[str, float]


def as_number(value: object) -> float | None:
    for read in (str, count_or_real):
        with suppress(ValueError):
            if math.isfinite(number := float(str(read(value)))):
                return number
    return None


def format_setting(value: object) -> str:
    """Format a setting's value as an arm's name has it, such as `gist(window=16)`."""
    if isinstance(value, dict):
        inner = ",".join(
            f"{key}={format_setting(item)}" for key, item in value.items() if key != "kind"
        )
        return f"{value.get('kind', '')}({inner})"
    if isinstance(value, list):
        return f"[{','.join(map(format_setting, value))}]"
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def group_points(points: Iterable[DesignPoint]) -> list[list[DesignPoint]]:
    """Group the points that belong to one named arm and vary the same settings."""
    groups: dict[tuple[str | None, frozenset[str]], list[DesignPoint]] = defaultdict(list)
    for point in points:
        groups[point.group, frozenset(point.varied)].append(point)
    return list(groups.values())


def _levels(points: Sequence[DesignPoint]) -> dict[str, list[str]]:
    """Return the distinct values of each setting that has more than one."""
    found = {
        s: [*dict.fromkeys(format_setting(p.varied[s]) for p in points)] for s in points[0].varied
    }
    return {setting: levels for setting, levels in found.items() if len(levels) > 1}


def _columns(points: Sequence[DesignPoint], setting: str) -> tuple[list[list[float]], float | None]:
    """Return a setting's columns of the design matrix, and their scale if the setting is numeric.

    A numeric setting is standardized. Any other gets an indicator for each level but the first.
    """
    numbers = [n for p in points if (n := as_number(p.varied[setting])) is not None]
    if len(numbers) == len(points):
        values = np.log10(numbers) if setting in points[0].logarithmic else np.array(numbers)
        if spread := float(values.std()):
            return [((values - values.mean()) / spread).tolist()], spread
    texts = [format_setting(point.varied[setting]) for point in points]
    levels = list(dict.fromkeys(texts))[1 : MAX_LEVELS + 1]
    return [[float(text == level) for text in texts] for level in levels], None


def _regression(points: Sequence[DesignPoint], settings: Sequence[str]) -> Regression | None:
    """Return the regression for the first setting's slope.

    The result is None if that setting is not numeric, or is collinear with the others.
    """
    keys = [tuple(format_setting(point.varied[s]) for s in settings) for point in points]
    distinct = dict(zip(keys, points, strict=True))
    parts = [_columns([*distinct.values()], setting) for setting in settings]
    if (spread := parts[0][1]) is None or any(len(part) >= MAX_LEVELS for part, _ in parts):
        return None
    design = np.array([*(column for part, _ in parts for column in part), [1.0] * len(distinct)]).T
    solver = np.linalg.pinv(design, rcond=1e-10)
    if not np.allclose(solver[0] @ design, np.arange(design.shape[1]) == 0):
        return None
    rows = {key: row for row, key in enumerate(distinct)}
    return Regression([rows[key] for key in keys], design, solver, solver[0] / spread)


def find_sweeps(points: Sequence[DesignPoint]) -> Iterator[Sweep]:
    """Yield a sweep for each numeric setting whose slope least squares can identify.

    The other settings are held fixed. One that is crossed with the rest is averaged over instead,
    so that its curvature does not count as the others' lack of fit.
    """
    levels = _levels(points)
    words = [{s: f"{s}={format_setting(point.varied[s])}" for s in levels} for point in points]
    cells = {
        s: [" ".join(w for other, w in own.items() if other != s) for own in words] for s in levels
    }
    distinct = len({tuple(own.values()) for own in words})
    crossed = {s for s in levels if len(set(cells[s])) * len(levels[s]) == distinct == len(points)}
    for setting in levels:
        others = [] if setting in crossed else [s for s in levels if s not in {*crossed, setting}]
        if fit := _regression(points, [setting, *others]):
            yield Sweep(
                points[0].group,
                setting,
                [point.name for point in points],
                [as_number(point.varied[setting]) or 0.0 for point in points],
                (fit.slope / np.bincount(fit.groups))[fit.groups].tolist(),
                cells[setting],
                setting in points[0].logarithmic,
                setting in crossed,
                fit,
            )


def grid_contrasts(points: Sequence[DesignPoint]) -> Iterator[Contrast]:
    """Yield the contrasts of a full grid of two or more settings.

    Each contrast is averaged over the settings that it does not name.
    """
    levels = _levels(points)
    cells = {point.name: {s: format_setting(point.varied[s]) for s in levels} for point in points}
    distinct = len({tuple(cell.values()) for cell in cells.values()})
    if len(levels) < 2 or not distinct == len(points) == math.prod(map(len, levels.values())):
        return
    for settings in (*itertools.combinations(levels, 1), *itertools.combinations(levels, 2)):
        arms = defaultdict(list)
        for name, cell in cells.items():
            arms[tuple(cell[setting] for setting in settings)].append(name)
        firsts = [levels[setting][0] for setting in settings]
        for values in itertools.product(*(levels[setting][1:] for setting in settings)):
            weights: dict[str, float] = {}
            for corner in itertools.product(*zip(values, firsts, strict=True)):
                sign = (-1) ** sum(a != b for a, b in zip(corner, values, strict=True))
                weights |= dict.fromkeys(arms[corner], sign / len(arms[corner]))
            ours, theirs = (dict(zip(settings, each, strict=True)) for each in (values, firsts))
            yield Contrast(ours, theirs, weights)
