"""Expands `vary` and `arms` into the arms of a study, each with its own checked settings."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from mixlab.errors import InputError, hint
from mixlab.study.document import Document, Place
from mixlab.study.draws import Draws
from mixlab.study.overrides import Override, apply
from mixlab.study.problems import Problem, located, problems
from mixlab.study.schema import MAX_RUNS, Design, RunSettings

Axis = list[Override]


@dataclass(frozen=True)
class Arm:
    name: str
    group: str | None
    """The entry of `arms` that it comes from."""
    overrides: tuple[Override, ...]
    settings: RunSettings
    baseline: str | None = None
    tuned: tuple[str, ...] = ()
    """The paths of `tune`."""
    candidate_for: str | None = None
    """Its name without their values."""

    @property
    def labels(self) -> dict[str, str]:
        """Its values, each as one short text."""
        return {override.path: _label(override.value) for override in self.overrides}

    @property
    def values(self) -> dict[str, Any]:
        return {override.path: override.value for override in self.overrides}


class Group(NamedTuple):
    name: str | None
    fixed: dict[str, Override]
    axes: dict[str, Axis]
    drawn: tuple[tuple[Override, ...], ...] = ((),)
    """The points of `random`."""

    @property
    def varied(self) -> set[str]:
        return {*self.axes, *(override.path for override in self.drawn[0])}


@dataclass(frozen=True)
class Template:
    """The study's settings at its scale, before any arm's overrides."""

    data: dict[str, Any]
    scale: Sequence[Override]
    document: Document

    def settings(self, overrides: Sequence[Override]) -> tuple[RunSettings, dict[str, Problem]]:
        """Also returns the overrides left out, as belonging to another kind than this arm's.

        That lets a grid cross `model.attention: [full, gist]` with `model.attention.ratio`.
        """
        passed_over: dict[str, Problem] = {}
        while True:
            used = [override for override in overrides if override.path not in passed_over]
            data = apply(self.data, used, self.document)
            try:
                return RunSettings.model_validate(data), passed_over
            except ValidationError as error:
                problem = problems(error)[0]
            culprit = next((o for o in used if o.parts == problem.place), None)
            if not (culprit and problem.unknown_key and _has_kind(data, culprit.parts[:-1])):
                raise self.error(problem, used)
            passed_over[culprit.path] = problem

    def error(self, problem: Problem, overrides: Sequence[Override]) -> InputError:
        return located(problem, [*self.scale, *overrides], self.document)


def _has_kind(data: Any, parts: Sequence[str]) -> bool:
    for key in parts:
        data = data.get(key) if isinstance(data, dict) else None
    return isinstance(data, dict) and "kind" in data


def groups_of(design: Design, document: Document) -> list[Group]:
    """Refuses a design that is too large before anything is expanded."""
    shared = _axes(design.vary, ("vary",), document)
    own: dict[str, Group] = {}
    for index, arm in enumerate(design.arms):
        if arm.name in own:
            raise document.error(("arms", index, "name"), "two arms have this name. Rename one.")
        if arm.like is not None and arm.like not in own:
            message = f"no earlier arm is called '{arm.like}'. {hint(arm.like, own)}"
            raise document.error(("arms", index, "like"), message)
        parent = own[arm.like] if arm.like else Group(None, {}, {})
        fixed = {p: Override(p, v, ("arms", index, "set", p)) for p, v in arm.set.items()}
        axes = _axes(arm.vary, ("arms", index, "vary"), document)
        for override in fixed.values():
            _check_path(override.path, override.place, document)
            if override.path in axes | shared and not isinstance(override.value, dict):
                raise document.error(override.place, "`vary` replaces this value. Keep one.")
        if twice := next((path for path in axes if path in shared), None):
            message = "the top-level `vary` has this path too. Keep one."
            raise document.error(("arms", index, "vary", twice), message)
        inherited = {path: axis for path, axis in parent.axes.items() if path not in fixed}
        own[arm.name] = Group(arm.name, parent.fixed | fixed, inherited | axes)
    groups = [g._replace(axes=g.axes | shared) for g in own.values()] or [Group(None, {}, shared)]
    runs = len(design.seeds) * sum(math.prod(map(len, g.axes.values())) for g in groups)
    runs *= design.random.draws if design.random else 1
    runs *= math.prod(map(len, design.tune.values()))
    if runs > MAX_RUNS:
        count = f"{runs:,}" if runs < 10**15 else "countless"
        message = f"arms x seeds makes {count} runs, and a study may have {MAX_RUNS:,}. Split it."
        raise document.error(
            ("vary" if shared else "arms" if own else "random" if design.random else "tune",),
            message,
        )
    if design.random:
        drawn = _drawn(design.random, {p for g in groups for p in (*g.axes, *g.fixed)}, document)
        groups = [group._replace(drawn=drawn) for group in groups]
    for path in _axes(design.tune, ("tune",), document):
        if any(path in {*group.varied, *group.fixed} for group in groups):
            raise document.error(("tune", path), "`vary` or an arm has this path too. Keep one.")
        if path.partition(".")[0] in ("evals", "randomness"):
            raise document.error(("tune", path), "this is no setting of the training. Use `vary`.")
    return groups


def _drawn(random: Draws, taken: set[str], document: Document) -> tuple[tuple[Override, ...], ...]:
    for path in random.vary:
        _check_path(path, ("random", "vary", path), document)
        if path in taken:
            message = "`vary` or an arm has this path too. Keep one."
            raise document.error(("random", "vary", path), message)
    drawn = tuple(
        tuple(Override(p, value, ("random", "vary", p, i), True) for p, value in point.items())
        for i, point in enumerate(random.points())
    )
    if len(drawn) < random.draws:
        message = f"only {len(drawn)} distinct points came up. Lower it, or use `vary` for a grid."
        raise document.error(("random", "draws"), message)
    return drawn


def _check_path(path: str, place: Place, document: Document) -> None:
    head = path.partition(".")[0]
    if head in Design.model_fields:
        raise document.error(
            place, f"`{head}` cannot differ between arms. Set it once, at the top."
        )
    if not all(path.split(".")) or path.count(".") > 8:
        raise document.error(place, "this is not a path. Write one such as train.lr.")


def _axes(vary: dict[str, list[Any]], place: Place, document: Document) -> dict[str, Axis]:
    for path in vary:
        _check_path(path, (*place, path), document)
    return {
        path: [Override(path, value, (*place, path, i), True) for i, value in enumerate(values)]
        for path, values in vary.items()
    }


def points(group: Group) -> Iterator[tuple[Override, ...]]:
    for drawn, *point in itertools.product(group.drawn, *group.axes.values()):
        yield (*group.fixed.values(), *drawn, *point)


def expand(design: Design, template: Template) -> list[Arm]:
    groups = groups_of(design, template.document)
    labels = _labels({*design.tune, *(path for group in groups for path in group.varied)})
    arms: dict[str, Arm] = {}
    used: set[str] = set()
    unused: dict[str, InputError] = {}
    for group in groups:
        seen: dict[str, str] = {}
        for overrides in points(group):
            settings, passed_over = template.settings(overrides)
            used |= {override.path for override in overrides} - set(passed_over)
            for path, problem in passed_over.items():
                if path not in unused or "Did you mean" in problem.message:
                    unused[path] = template.error(problem, overrides)
            varied = [override for override in overrides if override.varied]
            words = [f"{labels[override.path]}={_label(override.value)}" for override in varied]
            name = " ".join([group.name, *words] if group.name else words) or "base"
            twin = seen.setdefault(settings.model_dump_json(), name)
            if name in arms or (twin != name and not passed_over):
                message = f"the arms '{twin}' and '{name}' are the same. Remove the repeated value."
                raise template.document.error(varied[-1].place[:-2] if varied else (), message)
            arms[name] = Arm(name, group.name, overrides, settings)
    for path in unused.keys() - used:
        raise unused[path]
    paired = _with_baselines(list(arms.values()), design, template.document)
    return _candidates(paired, design, template, labels) if design.tune else paired


def _candidates(
    arms: list[Arm], design: Design, template: Template, labels: dict[str, str]
) -> list[Arm]:
    """Each arm at each point of `tune`. Until one is chosen, its baseline is at the same point."""
    axes = _axes(design.tune, ("tune",), template.document)
    if any(len({repr(o.value) for o in axis}) < len(axis) for axis in axes.values()):
        raise template.document.error(("tune",), "a value is listed twice. Remove one.")
    found: dict[str, Arm] = {}
    names: dict[tuple[str, int], str] = {}
    unused: dict[str, InputError] = {}
    used: set[str] = set()
    grid = list(itertools.product(*axes.values()))
    for arm, (number, point) in itertools.product(arms, enumerate(grid)):
        settings, passed_over = template.settings(overrides := (*arm.overrides, *point))
        for path in passed_over.keys() & axes.keys():
            unused[path] = template.error(passed_over[path], overrides)
        used |= axes.keys() - passed_over.keys()
        # An arm of another kind lacks a tuned key, and has one candidate for all its values.
        own = (override for override in point if override.path not in passed_over)
        words = "".join(f" {labels[override.path]}={_label(override.value)}" for override in own)
        names[arm.name, number] = name = arm.name + words
        if not (settings.mixture and settings.sources):
            raise template.document.error(("tune",), "it needs training. Add a `mixture`.")
        candidate = Arm(name, arm.group, overrides, settings, arm.baseline, tuple(axes), arm.name)
        found.setdefault(name, candidate)
    for path in unused.keys() - used:
        raise unused[path]
    numbers = {name: number for (_, number), name in reversed(names.items())}
    return [
        replace(arm, baseline=arm.baseline and names[arm.baseline, numbers[arm.name]])
        for arm in found.values()
    ]


def _labels(paths: set[str]) -> dict[str, str]:
    """Each path's shortest ending that no other path has."""

    def shortest(path: str) -> str:
        parts = path.split(".")
        endings = (".".join(parts[-n:]) for n in range(1, len(parts)))
        others = paths - {path}
        return next(
            (e for e in endings if not any(f".{p}".endswith(f".{e}") for p in others)), path
        )

    return {path: shortest(path) for path in paths}


def _label(value: Any) -> str:
    if isinstance(value, dict):
        inner = ",".join(f"{key}={_label(item)}" for key, item in value.items() if key != "kind")
        return f"{value.get('kind', '')}({inner})"
    if isinstance(value, list):
        return f"[{','.join(map(_label, value))}]"
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def nearest(arm: Arm, others: Sequence[Arm]) -> Arm:
    """The first of those that share most of its varied values."""
    values = arm.values
    return max(
        others,
        key=lambda other: sum(
            values.get(o.path, ()) == o.value for o in other.overrides if o.varied
        ),
    )


def _with_baselines(arms: list[Arm], design: Design, document: Document) -> list[Arm]:
    by_group: dict[str | None, list[Arm]] = {}
    for arm in arms:
        by_group.setdefault(arm.group, []).append(arm)
    wanted = {entry.name: entry.baseline for entry in design.arms}
    for index, entry in enumerate(design.arms):
        if entry.baseline is not None and entry.baseline not in wanted:
            message = f"there is no arm '{entry.baseline}'. {hint(entry.baseline, wanted)}"
            raise document.error(("arms", index, "baseline"), message)

    def baseline(arm: Arm) -> Arm:
        group = wanted.get(arm.group or "")
        if group is None:
            return arms[0]
        if group == arm.group:
            return by_group[group][0]
        return nearest(arm, by_group[group])

    return [
        arm if (other := baseline(arm)) is arm else replace(arm, baseline=other.name)
        for arm in arms
    ]
