"""Expand a study's sweeps into arms: the configurations to compare, each with valid settings."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from mixlab.analysis.design import format_setting
from mixlab.errors import InputError, hint
from mixlab.settings import MAX_COUNT, format_count
from mixlab.study.ladder import SIZE, TOKENS, Ladder, Rung, find_conflict, written_paths
from mixlab.study.limits import (
    DRAWS,
    MAX_ARMS,
    MAX_LIST,
    MAX_OVERRIDES,
    MAX_RUNS,
    SETTINGS,
    PlanningBudget,
    count_values,
    find_long_list,
)
from mixlab.study.overrides import Override, apply_overrides, locate_problem
from mixlab.study.parsing import KeyPath, ParsedYaml
from mixlab.study.problems import SettingProblem, list_problems
from mixlab.study.random_sweep import Draws
from mixlab.study.schema import Design, RunSettings

Axis = list[Override]
"""One dimension of a grid: an override for each value of one setting."""
Point = tuple[Override, ...]
_TAKEN = "`vary` or an arm has this path too. Keep one."


@dataclass(frozen=True)
class Arm:
    """One configuration of a study. It is trained once for each seed."""

    name: str
    group: str | None
    """The name of the entry of `arms` that this arm comes from, if there is one."""
    overrides: tuple[Override, ...]
    settings: RunSettings
    baseline: str | None = None
    """The name of the arm that this one is compared with."""
    tuned: tuple[str, ...] = ()
    """The paths of the settings that the study's `tune` grid varies."""
    candidate_for: str | None = None
    """The arm's name without its tuned values, which all its tuning candidates share."""
    rung: Rung | None = None
    """The arm's size and ratio, if the study is a ladder."""
    variant: str | None = None
    """The name that the arm would have without the ladder, which it shares across the rungs."""

    @property
    def labels(self) -> dict[str, str]:
        """Return the arm's override values by path, each as a short text."""
        return {override.path: format_setting(override.value) for override in self.overrides}

    @property
    def values(self) -> dict[str, Any]:
        return {override.path: override.value for override in self.overrides}


class ArmGroup(NamedTuple):
    """One entry of `arms`: its fixed overrides, and the grid that it sweeps."""

    name: str | None
    fixed: dict[str, Override]
    axes: dict[str, Axis]
    drawn: tuple[Point, ...] = ((),)
    """The overrides of each point that the study's `random` sweep drew."""

    @property
    def varied(self) -> set[str]:
        return {*self.axes, *(override.path for override in self.drawn[0])}

    @property
    def grid_size(self) -> int:
        return math.prod(map(len, self.axes.values()))


@dataclass(frozen=True)
class BaseConfig:
    """The study's run settings at the chosen scale, before any arm's overrides are applied."""

    data: dict[str, Any]
    scale: Sequence[Override]
    document: ParsedYaml

    @cached_property
    def size(self) -> int:
        return count_values(self.data)

    def check_lists(self, data: dict[str, Any], overrides: Sequence[Override]) -> None:
        if place := find_long_list(data):
            message = f"a list of settings may have {MAX_LIST:,} entries. Shorten it."
            raise self.error(SettingProblem(place, message), overrides)

    def settings(
        self, overrides: Sequence[Override], budget: PlanningBudget, runs: int = 1
    ) -> tuple[RunSettings, dict[str, SettingProblem]]:
        """Return the validated settings with these overrides, and the overrides that were skipped.

        An override is skipped if its key belongs to another kind than the one this arm uses. That
        lets a grid cross `model.attention: [full, gist]` with `model.attention.ratio`.
        """
        skipped: dict[str, SettingProblem] = {}
        size = self.size + sum(count_values(override.value) for override in overrides)
        while True:
            budget.spend(SETTINGS, size if skipped else size * runs)
            used = [override for override in overrides if override.path not in skipped]
            self.check_lists(data := apply_overrides(self.data, used, self.document), used)
            try:
                return RunSettings.model_validate(data), skipped
            except ValidationError as error:
                problem = list_problems(error)[0]
            culprit = next((o for o in used if o.parts == problem.place), None)
            if not (culprit and problem.unknown_key and _has_kind(data, culprit.parts[:-1])):
                raise self.error(problem, used)
            skipped[culprit.path] = problem

    def error(self, problem: SettingProblem, overrides: Sequence[Override]) -> InputError:
        """Return the error for a problem, at the line of the override or setting that caused it."""
        return locate_problem(problem, [*self.scale, *overrides], self.document)


def _has_kind(data: Any, parts: Sequence[str]) -> bool:
    for key in parts:
        data = data.get(key) if isinstance(data, dict) else None
    return isinstance(data, dict) and "kind" in data


def check_override_count(overrides: int, place: KeyPath, document: ParsedYaml) -> None:
    if overrides > MAX_OVERRIDES:
        message = (
            f"an arm or a scale may have {MAX_OVERRIDES} overrides, counting those from `like`, "
            "`vary` and `tune`. Set whole sections at once."
        )
        raise document.error(place, message)


def build_groups(design: Design, base: BaseConfig, budget: PlanningBudget) -> list[ArmGroup]:
    """Return a group for each entry of `arms`. Refuse a design that would expand too far."""
    document, common = base.document, len(design.vary) + len(design.tune)
    check_override_count(common, ("vary" if design.vary else "tune",), document)
    shared = _axes(design.vary, ("vary",), document)
    own: dict[str, ArmGroup] = {}
    overrides = 0
    for index, arm in enumerate(design.arms):
        if arm.name in own:
            raise document.error(("arms", index, "name"), "two arms have this name. Rename one.")
        if arm.like is not None and arm.like not in own:
            message = f"no earlier arm is called '{arm.like}'. {hint(arm.like, own)}"
            raise document.error(("arms", index, "like"), message)
        parent = own[arm.like] if arm.like else ArmGroup(None, {}, {})
        fixed = {p: Override(p, v, ("arms", index, "set", p)) for p, v in arm.set.items()}
        axes = _axes(arm.vary, ("arms", index, "vary"), document)
        for override in fixed.values():
            _check_path(override.path, override.place, document)
            is_varied = override.path in axes or override.path in shared
            if is_varied and not isinstance(override.value, dict):
                raise document.error(override.place, "`vary` replaces this value. Keep one.")
        if twice := next((path for path in axes if path in shared), None):
            message = "the top-level `vary` has this path too. Keep one."
            raise document.error(("arms", index, "vary", twice), message)
        inherited = {path: axis for path, axis in parent.axes.items() if path not in fixed}
        own[arm.name] = group = ArmGroup(arm.name, parent.fixed | fixed, inherited | axes)
        count = len(group.fixed) + len(group.axes) + common
        check_override_count(count, ("arms", index), document)
        budget.require(SETTINGS, overrides := overrides + count)
    entries = list(own.values()) or [ArmGroup(None, {}, {})]
    groups = [group._replace(axes=group.axes | shared) for group in entries]
    _check_size(design, groups, document)
    taken = {path for group in groups for path in (*group.axes, *group.fixed)}
    if design.random:
        drawn = _draw(design.random, taken, budget)
        groups = [group._replace(drawn=drawn) for group in groups]
        taken |= design.random.vary.keys()
    for path in _axes(design.tune, ("tune",), document):
        if path in taken:
            raise document.error(("tune", path), _TAKEN)
        if path.partition(".")[0] in ("evals", "randomness"):
            raise document.error(("tune", path), "only training settings are tuned. Use `vary`.")
    return groups


def _check_size(design: Design, groups: list[ArmGroup], document: ParsedYaml) -> None:
    arms = sum(group.grid_size for group in groups)
    arms *= design.random.draws if design.random else 1
    arms *= math.prod(map(len, design.tune.values()))
    arms *= len(design.ladder.rungs) if design.ladder else 1
    keys = ("vary", "arms", "random", "tune", "ladder")
    place = next(((key,) for key in keys if getattr(design, key)), ())
    if (runs := arms * len(design.seeds)) > MAX_RUNS:
        count = f"{runs:,}" if runs < 10**15 else "countless"
        message = f"arms x seeds makes {count} runs, and a study may have {MAX_RUNS:,}. Split it."
        raise document.error(place, message)
    if arms > MAX_ARMS:
        message = f"this makes {arms:,} arms, and a study may have {MAX_ARMS:,}. Split it."
        raise document.error(place, message)


def _draw(random: Draws, taken: set[str], budget: PlanningBudget) -> tuple[Point, ...]:
    """Draw the points of the random sweep, each as a tuple of overrides."""
    document, cost = budget.document, random.cost
    for path in random.vary:
        _check_path(path, ("random", "vary", path), document)
        if path in taken:
            raise document.error(("random", "vary", path), _TAKEN)
    attempts = min(10 * random.draws + 200, (DRAWS.most - budget.spent[DRAWS]) // cost)
    budget.spend(DRAWS, random.draws * cost, ("random",))
    drawn = tuple(
        tuple(Override(p, value, ("random", "vary", p, i), True) for p, value in point.items())
        for i, point in enumerate(random.points(attempts))
    )
    if len(drawn) < random.draws:
        message = f"only {len(drawn)} distinct points came up. Lower it, or use `vary` for a grid."
        raise document.error(("random", "draws"), message)
    return drawn


def _check_path(path: str, place: KeyPath, document: ParsedYaml) -> None:
    head = path.partition(".")[0]
    if head in Design.model_fields:
        message = f"`{head}` cannot differ between arms. Set it once, at the top."
        raise document.error(place, message)
    if not all(path.split(".")) or path.count(".") > 8:
        raise document.error(place, "this is not a path. Write one such as train.lr.")


def _axes(vary: dict[str, list[Any]], place: KeyPath, document: ParsedYaml) -> dict[str, Axis]:
    for path in vary:
        _check_path(path, (*place, path), document)
    return {
        path: [Override(path, value, (*place, path, i), True) for i, value in enumerate(values)]
        for path, values in vary.items()
    }


def grid_points(group: ArmGroup) -> Iterator[Point]:
    """Yield the overrides of each arm in a group."""
    for drawn, *point in itertools.product(group.drawn, *group.axes.values()):
        yield (*group.fixed.values(), *drawn, *point)


class RungOverrides:
    """Gives an arm the size, the tokens and the subsets of one rung of a ladder."""

    def __init__(
        self, ladder: Ladder, rung: Rung, first: Point, base: BaseConfig, budget: PlanningBudget
    ) -> None:
        """`first` has the overrides of the first arm, whose parameters set every arm's tokens."""
        self.ladder, self.base, self.budget = ladder, base, budget
        self.size = Override(SIZE, rung.size, ("ladder", "sizes"))
        self.tokens = Override(TOKENS, 1, ("ladder", "tokens_per_parameter"))
        self.check(first)
        model = base.settings((*first, self.size, self.tokens), budget)[0].model
        tokens = min(MAX_COUNT, math.ceil(rung.ratio * model.resolve(0).block_weights))
        self.tokens = self.tokens._replace(value=tokens)
        if ladder.target_tokens and tokens > ladder.target_tokens:
            message = f"{rung.name} alone has {format_count(tokens)} tokens. Raise it."
            raise base.document.error(("ladder", "target_tokens"), message)

    def check(self, point: Point) -> None:
        """Refuse an arm whose settings the ladder would replace, or cannot work with."""
        point = tuple(override for override in point if not override.is_of_ladder)
        for override in point:
            for path in {SIZE, TOKENS} & {*written_paths(override.value, override.path)}:
                message = "the `ladder` sets this for every arm. Remove one of the two."
                raise self.base.document.error(override.place, message, path)
        data = apply_overrides(self.base.data, point, self.base.document)
        if conflict := find_conflict(self.ladder, written_paths(data)):
            raise self.base.error(SettingProblem((*conflict[0].split("."),), conflict[1]), point)

    def added_to(self, point: Point) -> Point:
        self.check(point)
        point, target = (*point, self.size, self.tokens), self.ladder.target_tokens
        if not target or target == self.tokens.value:
            return point
        # Epochs are tokens over the source's size, so both shrink alike whatever the mixture is.
        share, place = float(f"{self.tokens.value / target:.6g}"), ("ladder", "target_tokens")
        corpora = self.base.settings(point, self.budget)[0].corpora
        return (*point, *(Override(f"sources.{name}.subset", share, place) for name in corpora))


class _Expansion:
    """Builds the arms of one design, and tracks the overrides that apply to none of them."""

    def __init__(self, design: Design, base: BaseConfig, budget: PlanningBudget) -> None:
        self.design, self.base, self.budget = design, base, budget
        self.groups = build_groups(design, base, budget)
        self.labels = _labels({*design.tune, *(p for group in self.groups for p in group.varied)})
        self.used: set[str] = set()
        self.errors: dict[str, InputError] = {}
        self.rungs: dict[Rung | None, RungOverrides] = {}
        if ladder := design.ladder:
            first = next(grid_points(self.groups[0]))
            self.rungs = {r: RungOverrides(ladder, r, first, base, budget) for r in ladder.rungs}

    def settings(self, overrides: Sequence[Override], runs: int) -> tuple[RunSettings, set[str]]:
        """Return an arm's settings, and the paths of the overrides that do not apply to it."""
        settings, skipped = self.base.settings(overrides, self.budget, runs)
        self.used |= {override.path for override in overrides} - skipped.keys()
        for path, problem in skipped.items():
            if path not in self.errors or "Did you mean" in problem.message:
                self.errors[path] = self.base.error(problem, overrides)
        return settings, set(skipped)

    def check_all_used(self) -> None:
        for path in self.errors.keys() - self.used:
            raise self.errors[path]

    def name(self, start: str | None, varied: Iterable[Override]) -> str:
        words = [f"{self.labels[each.path]}={format_setting(each.value)}" for each in varied]
        return " ".join([start, *words] if start else words) or "base"

    def arms(self, rung: Rung | None) -> list[Arm]:
        """Return the arms of one rung, or all the arms of a study that is no ladder."""
        runs, arms = 1 if self.design.tune else len(self.design.seeds), {}
        count = sum(len(group.drawn) * group.grid_size for group in self.groups)
        self.budget.require(SETTINGS, self.base.size * count * runs)
        for group in self.groups:
            seen: dict[str, str] = {}
            for point in grid_points(group):
                overrides = self.rungs[rung].added_to(point) if rung else point
                settings, skipped = self.settings(overrides, runs)
                varied = [override for override in overrides if override.varied]
                name = self.name(group.name, varied)
                twin = seen.setdefault(settings.model_dump_json(), name)
                if name in arms or (twin != name and not skipped):
                    message = f"the arms '{twin}' and '{name}' are the same. Remove the repeat."
                    raise self.base.document.error(varied[-1].place[:-2] if varied else (), message)
                arms[name] = arm = Arm(name, group.name, overrides, settings)
                if rung:
                    whole = f"{name} {rung.name}" if group.name or varied else rung.name
                    arms[name] = replace(arm, name=whole, rung=rung, variant=name)
        self.check_all_used()
        return list(arms.values())

    def candidates(self, arms: list[Arm]) -> list[Arm]:
        """Return a tuning candidate for each arm at each point of the `tune` grid.

        Until tuning has chosen, a candidate's baseline is the baseline arm at the same point.
        """
        document = self.base.document
        axes = _axes(self.design.tune, ("tune",), document)
        if any(len({repr(o.value) for o in axis}) < len(axis) for axis in axes.values()):
            raise document.error(("tune",), "a value is listed twice. Remove one.")
        found: dict[str, Arm] = {}
        names: dict[tuple[str, int], str] = {}
        grid = enumerate(itertools.product(*axes.values()))
        for arm, (number, point) in itertools.product(arms, grid):
            overrides = (*arm.overrides, *point)
            if arm.rung:
                self.rungs[arm.rung].check(overrides)
            settings, skipped = self.settings(overrides, len(self.design.seeds))
            # An arm of another kind lacks a tuned key, and has one candidate for all its values.
            own = (override for override in point if override.path not in skipped)
            names[arm.name, number] = name = self.name(arm.name, own)
            if not (settings.mixture and settings.sources):
                raise document.error(("tune",), "tuning needs training. Add a `mixture`.")
            tuned = replace(arm, name=name, overrides=overrides, settings=settings)
            found.setdefault(name, replace(tuned, tuned=tuple(axes), candidate_for=arm.name))
        self.check_all_used()
        numbers = {name: number for (_, number), name in reversed(names.items())}
        return [
            replace(arm, baseline=arm.baseline and names[arm.baseline, numbers[arm.name]])
            for arm in found.values()
        ]


def expand_arms(design: Design, base: BaseConfig, budget: PlanningBudget) -> list[Arm]:
    """Return every arm of the design, with its settings and its baseline."""
    expansion = _Expansion(design, base, budget)
    arms = [
        arm
        for rung in expansion.rungs or [None]
        for arm in assign_baselines(expansion.arms(rung), design, base.document)
    ]
    return expansion.candidates(arms) if design.tune else arms


def _labels(paths: set[str]) -> dict[str, str]:
    """Return the shortest ending of each path that no other path shares, for arms' names."""

    def endings(path: str) -> list[str]:
        parts = path.split(".")
        return [".".join(parts[-n:]) for n in range(1, len(parts) + 1)]

    counts = Counter(ending for path in paths for ending in endings(path))
    return {path: next((e for e in endings(path) if counts[e] == 1), path) for path in paths}


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


class ArmIndex:
    """An index of arms by their varied values, to find the one most like another arm."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        self.arms, self.names = arms, {arm.name for arm in arms}
        holders: dict[tuple[str, Hashable], list[int]] = {}
        for number, arm in enumerate(arms):
            for override in (override for override in arm.overrides if override.varied):
                holders.setdefault((override.path, _hashable(override.value)), []).append(number)
        self._holders = {pair: np.array(numbers) for pair, numbers in holders.items()}

    def nearest(self, arm: Arm) -> Arm:
        """Return the first indexed arm that shares the most values with the given arm."""
        shared = np.zeros(len(self.arms), int)
        for path, value in arm.values.items():
            if (holders := self._holders.get((path, _hashable(value)))) is not None:
                shared[holders] += 1
        return self.arms[int(shared.argmax())]


def assign_baselines(arms: list[Arm], design: Design, document: ParsedYaml) -> list[Arm]:
    """Return the arms, each with the name of the arm that it is compared with."""
    by_group: dict[str | None, list[Arm]] = {}
    for arm in arms:
        by_group.setdefault(arm.group, []).append(arm)
    wanted = {entry.name: entry.baseline for entry in design.arms}
    for index, entry in enumerate(design.arms):
        if entry.baseline is not None and entry.baseline not in wanted:
            message = f"there is no arm '{entry.baseline}'. {hint(entry.baseline, wanted)}"
            raise document.error(("arms", index, "baseline"), message)
    indexes = {group: ArmIndex(by_group[group]) for group in {*wanted.values()} if group}

    def baseline(arm: Arm) -> Arm:
        group = wanted.get(arm.group or "")
        if group is None:
            return arms[0]
        return by_group[group][0] if group == arm.group else indexes[group].nearest(arm)

    return [
        arm if (other := baseline(arm)) is arm else replace(arm, baseline=other.name)
        for arm in arms
    ]
