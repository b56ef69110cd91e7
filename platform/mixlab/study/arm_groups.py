"""Read each entry of `arms` as fixed overrides and a grid, and refuse a design that is too big."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from mixlab.errors import hint
from mixlab.study.arms import BaseConfig
from mixlab.study.limits import (
    DRAWS,
    MAX_ARMS,
    MAX_OVERRIDES,
    MAX_RUNS,
    SETTINGS,
    PlanningBudget,
)
from mixlab.study.overrides import Override
from mixlab.study.parsing import KeyPath, ParsedYaml
from mixlab.study.random_sweep import Draws, Range
from mixlab.study.schema import Design
from mixlab.study.search import Axes, Search

Axis = list[Override]
"""One dimension of a grid: an override for each value of one setting."""
Point = tuple[Override, ...]
_AFTER_CLEANING = {"transforms", "packing", "mix"}
_TAKEN = "`vary` or an arm has this path too. Keep one."


class TuneSection(NamedTuple):
    """A `tune` in its long form, and where the study file has it."""

    search: Search
    place: KeyPath
    vary_place: KeyPath
    """The place of the mapping that has the tuned paths."""


class ArmGroup(NamedTuple):
    """One entry of `arms`: its fixed overrides, and the grid that it sweeps."""

    name: str | None
    fixed: dict[str, Override]
    axes: dict[str, Axis]
    drawn: tuple[Point, ...] = ((),)
    """The overrides of each point that the study's `random` sweep drew."""
    tune: TuneSection | None = None

    @property
    def varied(self) -> set[str]:
        return {*self.axes, *(override.path for override in self.drawn[0])}

    @property
    def tuned(self) -> list[str]:
        return [*self.tune.search.vary] if self.tune else []

    @property
    def grid_size(self) -> int:
        return math.prod(map(len, self.axes.values()))


def check_override_count(overrides: int, place: KeyPath, document: ParsedYaml) -> None:
    if overrides > MAX_OVERRIDES:
        message = (
            f"an arm or a scale may have {MAX_OVERRIDES} overrides, counting those from `like`, "
            "`vary` and `tune`. Set whole sections at once."
        )
        raise document.error(place, message)


def build_groups(design: Design, base: BaseConfig, budget: PlanningBudget) -> list[ArmGroup]:
    """Return a group for each entry of `arms`. Refuse a design that would expand too far."""
    document = base.document
    whole = ArmGroup(None, {}, {}, tune=_read_tune(design.tune, ("tune",), design, document))
    count = len(design.vary) + len(whole.tuned)
    check_override_count(count, ("vary" if design.vary else "tune",), document)
    shared = grid_axes(design.vary, ("vary",), document)
    own: dict[str, ArmGroup] = {}
    overrides = 0
    for index, arm in enumerate(design.arms):
        if arm.name in own:
            raise document.error(("arms", index, "name"), "two arms have this name. Rename one.")
        if arm.like is not None and arm.like not in own:
            message = f"no earlier arm is called '{arm.like}'. {hint(arm.like, own)}"
            raise document.error(("arms", index, "like"), message)
        parent = own[arm.like] if arm.like else whole
        fixed = {p: Override(p, v, ("arms", index, "set", p)) for p, v in arm.set.items()}
        axes = grid_axes(arm.vary, ("arms", index, "vary"), document)
        for override in fixed.values():
            _check_path(override.path, override.place, document)
            is_varied = override.path in axes or override.path in shared
            if is_varied and not isinstance(override.value, dict):
                raise document.error(override.place, "`vary` replaces this value. Keep one.")
        if twice := next((path for path in axes if path in shared), None):
            message = "the top-level `vary` has this path too. Keep one."
            raise document.error(("arms", index, "vary", twice), message)
        inherited = {path: axis for path, axis in parent.axes.items() if path not in fixed}
        tune = parent.tune
        if "tune" in arm.model_fields_set:
            tune = _read_tune(arm.tune, ("arms", index, "tune"), design, document)
        group = ArmGroup(arm.name, parent.fixed | fixed, inherited | axes, tune=tune)
        own[arm.name] = group
        count = len(group.fixed) + len(group.axes) + len(design.vary) + len(group.tuned)
        check_override_count(count, ("arms", index), document)
        budget.require(SETTINGS, overrides := overrides + count)
    entries = list(own.values()) or [whole]
    groups = [group._replace(axes=group.axes | shared) for group in entries]
    _check_size(design, groups, document)
    taken = {path for group in groups for path in (*group.axes, *group.fixed)}
    if design.random:
        drawn = _draw(design.random, taken, budget)
        groups = [group._replace(drawn=drawn) for group in groups]
    for group in groups:
        for path in (path for path in group.tuned if path in group.varied or path in group.fixed):
            assert group.tune
            remedy = " Or give that arm its own `tune`, which may be null." * bool(group.name)
            raise document.error((*group.tune.vary_place, path), _TAKEN + remedy)
    if whole.tune and not any(group.tune is whole.tune for group in groups):
        raise document.error(
            ("tune",), "every arm has its own, so this changes nothing. Remove it."
        )
    return groups


def _read_tune(
    written: Search | Axes, place: KeyPath, design: Design, document: ParsedYaml
) -> TuneSection | None:
    if isinstance(written, Search):
        section = TuneSection(written, place, (*place, "vary"))
    elif written:
        vary = {path: Range(choices=values) for path, values in written.items()}
        section = TuneSection(Search(vary=vary), place, place)
    else:
        return None
    search = section.search
    for path, values in search.vary.items():
        _check_path(path, at := (*section.vary_place, path), document)
        head, *rest = path.split(".")
        if head in ("evals", "randomness"):
            raise document.error(at, "only training settings are tuned. Use `vary`.")
        if len(set(map(repr, choices := values.choices or []))) < len(choices):
            raise document.error(at, "a value is listed twice. Remove one.")
        # All runs are scored on the same text, which depends on what any of them reads or cleans.
        if head == "sources" and not search.is_grid and not _AFTER_CLEANING & {*rest[1:2]}:
            message = "a search cannot change which documents are read or kept. Use a grid."
            raise document.error(at, message)
    if shared := set(search.tuning_seeds) & set(design.seeds):
        message = f"{min(shared)} is a seed of the trials, which choose the winner. List another."
        raise document.error(("seeds",), message)
    return section


def _check_size(design: Design, groups: list[ArmGroup], document: ParsedYaml) -> None:
    copies = design.random.draws if design.random else 1
    copies *= len(design.ladder.rungs) if design.ladder else 1
    arms = runs = 0
    for group in groups:
        count, search = group.grid_size * copies, group.tune and group.tune.search
        arms += count * (search.size if search else 1)
        runs += count * (
            len(design.seeds) + (sum(search.rung_sizes) * search.seeds if search else 0)
        )
    keys = ("vary", "arms", "random", "tune", "ladder")
    place = next(((key,) for key in keys if getattr(design, key)), ())
    if runs > MAX_RUNS:
        told = f"{runs:,}" if runs < 10**15 else "countless"
        message = f"arms x seeds makes {told} runs, and a study may have {MAX_RUNS:,}. Split it."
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


def grid_axes(vary: dict[str, list[Any]], place: KeyPath, document: ParsedYaml) -> dict[str, Axis]:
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
