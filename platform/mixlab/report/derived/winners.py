"""Writes a tuned study again with each arm's winning settings, for `mixlab results --write`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mixlab.analysis.results import Results
from mixlab.errors import InputError
from mixlab.evals.settings import default_name
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import RunRow
from mixlab.lineage.results import runs_of, study_by_id
from mixlab.lineage.scores import StudyScores
from mixlab.report.derived.study_file import move_paths, recorded_data, study_text
from mixlab.report.export import escape_controls

MAX_NAME = 100
_SWEEPS = ("vary", "arms", "random", "ladder")

Values = Mapping[str, Any]
"""Settings by their dotted paths."""


def _winners(results: Results) -> dict[str, Values]:
    if not results.tuning:
        raise InputError(f"{results.name} has no `tune`, and so no winners for --write to fill in.")
    for tuning in results.tuning:
        if tuning.trials and all(trial.status == "diverged" for trial in tuning.trials):
            raise InputError(
                f"every trial of {tuning.arm} diverged, so it has no winner. Change its `tune`."
            )
    if any(tuning.chosen is None for tuning in results.tuning):
        raise InputError(
            f"{results.name} is {results.status}, and has no winners yet. Run the study to its end."
        )
    return {tuning.arm: tuning.chosen or {} for tuning in results.tuning}


def _is_within(path: str, others: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{other}.") for other in others)


def _own_values(row: RunRow) -> dict[str, Any]:
    return {path: value for path, value in row.arm.items() if path not in row.design["tuned"]}


def _common_winner(rows: Mapping[str, RunRow], winners: Mapping[str, Values]) -> Values | None:
    """Return the winner of all arms, if it means the same in the base settings as in each arm."""
    first, *others = (winners.get(name, {}) for name in rows)
    overridden = {path for row in rows.values() for path in _own_values(row)}
    # A setting inside a method belongs to the kind that the arm's recipe chooses.
    needs_recipe = "recipe" in overridden | first.keys() and any(p.count(".") > 1 for p in first)
    clashes = needs_recipe or any(_is_within(path, overridden) for path in first)
    clashes |= any(_is_within(path, first) for path in overridden)
    return None if clashes or any(other != first for other in others) else first


def _arm_values(row: RunRow, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return an arm's untuned overrides. A varied bare kind keeps the settings that `set` gave."""
    values, name, fixed = _own_values(row), row.design["group"], dict[str, Any]()
    while name in entries:
        fixed, name = (entries[name].get("set") or {}) | fixed, entries[name].get("like")
    kept = (p for p, own in fixed.items() if isinstance(own, dict) and p in values)
    return values | {path: fixed[path] for path in kept if fixed[path].get("kind") == values[path]}


def _listed_arms(
    data: Mapping[str, Any], study: StudyScores, winners: Mapping[str, Values]
) -> list[dict[str, Any]]:
    """Return one entry of `arms` for each arm, with all its settings and its baseline."""
    if data.get("ladder") and data.get("match") == "flops":
        raise InputError(
            "the arms of this ladder have different winners, and only a `ladder` matches FLOPs "
            "within each size. Copy the winners that `mixlab results` shows into a study per size."
        )
    entries = {str(entry["name"]): entry for entry in data.get("arms") or ()}
    names = {
        row.arm_name: name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 10]}… {number}"
        for number, (name, row) in enumerate(study.chosen.items(), 1)
    }
    first, arms = next(iter(names)), []
    for name, row in study.chosen.items():
        arm: dict[str, Any] = {"name": names[row.arm_name]}
        if values := _arm_values(row, entries) | dict(winners.get(name, {})):
            arm["set"] = values
        # An arm that names itself has no baseline, as the first arm of each rung of a ladder has.
        if (baseline := study.baselines.get(row.arm_name, row.arm_name)) != first:
            arm["baseline"] = names[baseline]
        arms.append(arm)
    return arms


def _scales(scales: Mapping[str, Values], tuned: Iterable[str], *, listed: bool) -> dict[str, Any]:
    """Return the scales without what tuning replaced, leaving out those that change the arms."""
    replaced = ["tune", *tuned]
    return {
        name: {path: value for path, value in own.items() if not _is_within(path, replaced)}
        for name, own in scales.items()
        if not any(_is_within(path, _SWEEPS if listed else ["arms"]) for path in own)
    }


def _reported_evals(evals: Any, study: StudyScores) -> list[Any]:
    """Return the entries of `evals` without the tasks whose items chose a winner."""
    rows = study.chosen.values()
    scored = {part for row in rows for s in row.steps for part in (s.metric or "").split("/")[:2]}
    unreported = {each["name"] for row in rows for each in row.settings["evals"]} - scored

    def name(entry: Any) -> str:
        own = entry if isinstance(entry, dict) else {"task": entry}
        return str(own.get("name") or default_name(own.get("task", "bpb")))

    return [e for e in (evals if isinstance(evals, list) else [evals]) if name(e) not in unreported]


def winning_study(results: Results, file: Path) -> str:
    """Return the text of a study to save as `file`, whose runs are the winners' own."""
    winners = _winners(results)
    with transaction(write=False) as session:
        recorded = study_by_id(session, results.id)
        study = StudyScores(runs_of(session, recorded))
    common = _common_winner(study.chosen, winners)
    data = recorded_data(recorded, common or {})
    scales = data.pop("scales", None)
    if common is None:
        arms = _listed_arms(data, study, winners)
        data = {key: value for key, value in data.items() if key not in _SWEEPS} | {"arms": arms}
    elif data.get("arms"):
        data["arms"] = [{k: v for k, v in arm.items() if k != "tune"} for arm in data["arms"]]
    data = {"name": None} | {key: value for key, value in data.items() if key != "tune"}
    # Under the same name, this study would become the search's next revision and hide it.
    data |= {"name": f"{results.name[: MAX_NAME - 5]}-best", "reserve_validation": True}
    if data.get("evals"):
        data["evals"] = _reported_evals(data["evals"], study)
    if scales and recorded.scale is None:
        tuned = {path for own in winners.values() for path in own}
        data["scales"] = _scales(scales, tuned, listed=common is None)
    data = move_paths(data, Path(recorded.folder), file.parent)
    if file.suffix.lower() == ".json":
        return json.dumps(data, indent=2, ensure_ascii=False) + "\n"
    scale = f", at the scale {recorded.scale}" * (recorded.scale is not None)
    origin = f"The winners of {results.name}, revision {results.revision}{scale}."
    return f"# {' '.join(escape_controls(origin).split())}\n{study_text(data)}"
