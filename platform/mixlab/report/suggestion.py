"""Implements `mixlab suggest`: proposes a data mixture, and a study that would confirm it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, ValidationError

from mixlab.analysis.decisions import decision_accuracy
from mixlab.analysis.effects import list_metrics
from mixlab.analysis.equal_tokens import tokens_at_metric
from mixlab.analysis.estimates import DIVERGED, Score
from mixlab.analysis.metric_names import higher_is_better
from mixlab.analysis.mixtures.fits import MixtureScores
from mixlab.analysis.mixtures.search import search_mixtures
from mixlab.analysis.mixtures.suggestion import Suggestion
from mixlab.analysis.mixtures.tables import MixtureTables, read_mixtures
from mixlab.analysis.mixtures.targets import MixtureTargets, read_targets
from mixlab.data.mixture import Mixture, Share, as_fractions
from mixlab.data.reading.numeric_table import name_key
from mixlab.errors import InputError, hint
from mixlab.evals.metrics import outcome_metrics, parse_step_metric
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import RunRow, StudyRow
from mixlab.lineage.results import runs_of, study_by_name
from mixlab.lineage.scores import StudyScores, missing_reason, tokens_at
from mixlab.report.derived.confirmation import confirming_study
from mixlab.report.derived.study_file import move_paths, recorded_data
from mixlab.settings import Count, Flag, Real, Settings, as_list, format_count
from mixlab.study.problems import list_problems
from mixlab.study.schema import RunSettings

_SHARES = re.compile(r"((?:phases\.[^.]+\.)?mixture)(\.shares(\..+)?)?")


class SuggestionGoal(Settings):
    metric: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1)]
    """The metrics to improve, each as `METRIC` or `METRIC=WEIGHT`."""
    at_most: dict[str, Real | str] = Field(default_factory=dict)
    at_least: dict[str, Real | str] = Field(default_factory=dict)
    present: dict[str, Share] = Field(default_factory=dict)
    maximize: Flag | None = None
    tokens: Count | None = None
    max_epochs: Real | None = Field(default=None, gt=0)
    available: dict[str, Count] = Field(default_factory=dict)
    predict: Path | None = None
    decimal: Literal[".", ","] | None = None

    def targets(
        self, known: Sequence[str], direction: Callable[[str], bool | None]
    ) -> MixtureTargets:
        limits = self.at_most, self.at_least
        return read_targets(self.metric, *limits, self.maximize, known, direction)


def _by_source(given: Mapping[str, Any], sources: Sequence[str]) -> dict[str, Any]:
    """Return the values under the sources' own spellings."""
    names = {name_key(name): name for name in sources}
    for name in (name for name in given if name_key(name) not in names):
        raise InputError(f"there is no source '{name}'. {hint(name, sources)}")
    return {names[name_key(name)]: value for name, value in given.items()}


def _as_numbers(shares: Any) -> dict[str, float]:
    """Return shares with `rest` as a number. Raise ValidationError if they are no mixture."""
    return {name: float(n) for name, n in Mixture(shares=shares, tokens=1).fractions().items()}


def _given_present(goal: SuggestionGoal, sources: Sequence[str]) -> dict[str, float] | None:
    try:
        return _as_numbers(_by_source(goal.present, sources)) if goal.present else None
    except ValidationError as error:
        raise InputError(f"--present: {list_problems(error)[0].message}") from None


def _search(
    trials: MixtureScores,
    targets: MixtureTargets,
    goal: SuggestionGoal,
    present: dict[str, float] | None,
    available: Mapping[str, float],
    budget: Any,
) -> tuple[Suggestion, int | None]:
    """Search for the best mixture that repeats no source more than the budget allows.

    `budget` has the mixture's `tokens` and `max_epochs`, and the tokens of a `batch` to leave
    spare. Also return the `max_epochs` that the present mixture needs, if that is more.
    """
    sizes, spare = (
        {**available, **_by_source(goal.available, trials.sources)},
        budget.get("batch", 0),
    )
    caps = {
        name: max(0, tokens * budget["max_epochs"] - spare) / budget["tokens"]
        for name, tokens in sizes.items()
    }
    asked = read_mixtures(goal.predict, trials.sources, goal.decimal) if goal.predict else None
    found = search_mixtures(trials, targets, caps, present, asked)
    better = (f"{'higher' if targets.is_maximized(m) else 'lower'} {m}" for m in targets.weights)
    verb = "were" if len(targets.weights) > 1 else "was"
    found.notes.append(f"A {' and a '.join(better)} {verb} taken as better.")
    epochs = {
        name: (share * budget["tokens"] + spare) / sizes[name]
        for name, share in (present or {}).items()
        if share > caps.get(name, 1)
    }
    if not epochs:
        return found, None
    name = max(epochs, key=epochs.__getitem__)
    found.notes.append(
        f"The present mixture would repeat {name} {epochs[name]:.3g} times, which is beyond "
        "max_epochs. The confirming study allows that in its arm alone."
    )
    return found, math.ceil(1.05 * epochs[name])  # A source's size may be an estimate.


def suggest_from_tables(mixtures: Path, losses: Path, goal: SuggestionGoal) -> Suggestion:
    if bool(goal.available) != bool(goal.tokens) or (goal.max_epochs and not goal.tokens):
        raise InputError("to keep within max_epochs, give both --tokens and --available SOURCE=N.")
    tables = MixtureTables(mixtures, losses, goal.decimal)
    targets = goal.targets(tables.metrics, higher_is_better)
    trials = tables.read(targets.metrics)
    budget = {"tokens": goal.tokens or 10**9, "max_epochs": goal.max_epochs or 4}
    found, epochs = _search(trials, targets, goal, _given_present(goal, trials.sources), {}, budget)
    data = {
        "sources": {name: f"data/{name}" for name in trials.sources},
        "mixture": {"shares": found.shares, **budget},
    }
    found.study = "# Fill in the sources' paths, the budget and the model.\n"
    found.study += confirming_study(found, "mixture", data, "mixture", 0, epochs)
    return found


def _value_at(settings: Any, place: str) -> Any:
    """Return the value at a dotted path of the settings, or None."""
    for key in place.split("."):
        settings = (settings or {}).get(key)
    return settings


def _mixture_path(arms: Sequence[RunRow]) -> str:
    """Return the path of the mixture whose shares take the most values among the arms."""
    places = sorted({m[1] for row in arms for path in row.arm if (m := _SHARES.fullmatch(path))})
    if not places:
        raise InputError(
            "this study has only one mixture. Vary `mixture.shares`: `random` draws them from a "
            "`dirichlet`."
        )
    return max(
        places, key=lambda p: len({str(_value_at(row.settings, f"{p}.shares")) for row in arms})
    )


def _comparable_arms(arms: Sequence[RunRow], place: str) -> list[RunRow]:
    """Return the largest set of arms that differ only in those shares.

    The larger model wins a tie.
    """
    cells = defaultdict(list)
    for row in arms:
        mixture = _value_at(row.settings, place)
        if mixture and mixture["hold"] == "total" and not mixture["replace"]:
            others = {
                path: value
                for path, value in sorted(row.arm.items())
                if not (path.startswith(f"{place}.shares") or path in row.design["tuned"])
            }
            others[place] = mixture | {"shares": None}
            cells[json.dumps(others)].append(row)
    if not cells:
        raise InputError("a fit needs arms that divide one budget, with no `hold` or `replace`.")
    return max(
        cells.values(),
        key=lambda rows: (len(rows), rows[0].design["traits"]["parameters"] or 0),
    )


def _source_sizes(arms: Sequence[RunRow], subsets: Mapping[str, float]) -> dict[str, float]:
    """Return each source's size in tokens, without the `subsets` that are given by their paths.

    A mix lasts as long as its scarcest part.
    """
    sizes = {
        name: row.tokens[name] / epochs / subsets.get(f"sources.{name}.subset", 1)
        for row in arms
        for name, epochs in (row.design["traits"]["epochs"] or {}).items()
        if epochs
    }
    sources = arms[0].settings["sources"]

    def size(name: str) -> float:
        if not sources[name]["mix"]:
            return float(sizes.get(name, math.inf))
        parts = as_fractions(sources[name]["mix"]).items()
        return min(size(part) / float(share) for part, share in parts if share)

    return {name: size(name) for name in sources}


def _written_shares(study: StudyRow, place: str, sources: Sequence[str]) -> dict[str, float] | None:
    """Return the shares that the file has before any arm's, unless they are no whole mixture."""
    try:
        shares = _as_numbers(_value_at(recorded_data(study, {}), f"{place}.shares"))
    except ValidationError:
        return None
    return shares if shares.keys() <= {*sources} else None


def _direction(run: RunRow, metric: str) -> bool | None:
    """Return whether a higher value is better, judging by its step and not by the user's names."""
    if metric in (step.metric for step in run.steps):  # Only bits per byte has its own step.
        return False
    final = (parse_step_metric(metric) or (metric,))[0]
    tasks = tuple(str(step.metric)[:-1] for step in run.steps if str(step.metric).endswith("/*"))
    measure = higher_is_better(final.rpartition("/")[2]) if final.startswith(tasks) else None
    return higher_is_better(metric) if measure is None else measure


def _scores(measured: StudyScores, arms: Sequence[RunRow], metric: str) -> list[float]:
    """Return a metric's score in each run of these arms, once it is known to be comparable."""
    tokens = (tokens_at_metric(metric, tokens_at(row)) for row in arms)
    if parse_step_metric(metric) and len(set(tokens)) > 1:
        raise InputError(f"the arms' {metric} comes after unequal tokens. Choose a final metric.")
    scores = [
        measured.scores[run.arm_name][run.seed].get(
            metric, Score(math.inf if missing_reason(run) == DIVERGED else math.nan)
        )
        for row in arms
        for run in measured.runs[row.arm_name]
    ]
    if len({score.basis for score in scores if math.isfinite(score.value)}) > 1:
        raise InputError(f"the arms' {metric} was scored on different text. Choose another metric.")
    return [score.value for score in scores]


def _mixture_scores(
    measured: StudyScores, arms: Sequence[RunRow], place: str, metrics: Sequence[str]
) -> MixtureScores:
    mixtures = [as_fractions(_value_at(row.settings, place)["shares"]) for row in arms]
    sources = [name for name in arms[0].settings["sources"] if any(m.get(name) for m in mixtures)]
    shares = [
        [float(mixture.get(name, 0)) for name in sources]
        for row, mixture in zip(arms, mixtures, strict=True)
        for _ in measured.runs[row.arm_name]
    ]
    notes = [f"Fitted to the {len(arms)} arms that differ from {arms[0].arm_name} in shares alone."]
    return MixtureScores(
        sources,
        np.array(shares),
        {metric: np.array(_scores(measured, arms, metric)) for metric in metrics},
        notes if len(arms) < len(measured.chosen) else [],
    )


def _ladder_subsets(study: StudyRow, run: RunRow) -> dict[str, float]:
    """Return the subsets of sources that a ladder gave this run, by their paths."""
    if not (rung := run.design.get("ladder")):
        return {}
    paths = rung.get("subsets")
    if paths is None:  # Earlier records do not list them. Only `target_tokens` makes any.
        ladder = recorded_data(study, {})["ladder"]
        is_subset = re.compile(r"sources\.[^.]+\.subset").fullmatch
        paths = filter(is_subset, run.arm) if ladder.get("target_tokens") else ()
    return {path: run.arm[path] for path in paths}


def suggest_from_study(name: str, goal: SuggestionGoal) -> Suggestion:
    if goal.decimal and not goal.predict:
        raise InputError("--decimal is for tables, and none is named. Leave it out.")
    with transaction(write=False) as session:
        study = study_by_name(session, name)
        measured = StudyScores(runs_of(session, study))
    if measured.unfinished_tuning:
        raise InputError(f"{measured.unfinished_tuning} Run the study to its end.")
    chosen = list(measured.chosen.values())
    first, *_ = arms = _comparable_arms(chosen, place := _mixture_path(chosen))
    known = outcome_metrics(list_metrics(measured.scores))
    targets = goal.targets(known, partial(_direction, first))
    trials = _mixture_scores(measured, arms, place, targets.metrics)
    sources = [*first.settings["sources"]]
    present = _given_present(goal, sources) or _written_shares(study, place, sources)
    given = goal.model_dump(include={"tokens", "max_epochs"}, exclude_none=True)
    traits = first.design["traits"]
    batch = traits["tokens"] / traits["steps"]
    budget = _value_at(first.settings, place) | given | {"batch": batch}
    # A ladder's subsets suit only its own budgets, so another budget gets the whole sources.
    subsets = _ladder_subsets(study, first) if goal.tokens else {}
    found, epochs = _search(trials, targets, goal, present, _source_sizes(arms, subsets), budget)
    found.notes.append(
        f"It keeps to {budget['max_epochs']:g} epochs at {format_count(budget['tokens'])} tokens."
    )
    scores = measured.comparable_scores
    found.decisions = decision_accuracy(scores, [*targets.weights], measured.sizes)
    own = {p: v for p, v in first.arm.items() if not p.startswith(f"{place}.shares")}
    own = {path: value for path, value in own.items() if path not in subsets}
    own |= {f"{place}.{key}": value for key, value in (given | {"shares": found.shares}).items()}
    fresh = max(row.seed for row in measured.runs[first.arm_name]) + 1
    data = recorded_data(study, own)
    kept = {k: data[k] for k in ("plugins", *RunSettings.model_fields, "compute") if k in data}
    kept = move_paths(kept, Path(study.folder), None)
    found.study = confirming_study(found, study.name, kept, place, fresh, epochs)
    return found
