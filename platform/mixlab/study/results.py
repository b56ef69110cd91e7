"""Reads a study's results out of lineage, which needs neither its file nor its sources."""

import re
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from mixlab.analysis.effects import Score, paired_effects
from mixlab.analysis.results import Results, RunResult
from mixlab.environment import home
from mixlab.errors import InputError, hint
from mixlab.files import is_locked, write_whole
from mixlab.store.artifacts import Artifacts
from mixlab.store.database import transaction
from mixlab.store.lineage import inputs_of
from mixlab.store.tables import ArtifactRow, RunRow, RunStepRow, StepRow, StudyRow
from mixlab.study.record import KILLED, latest_revision, study_lock
from mixlab.train.curve import Row, read_curve, with_names


def _runs(session: Session, study: StudyRow) -> list[RunRow]:
    artifacts = selectinload(RunRow.steps).selectinload(RunStepRow.artifact)
    query = select(RunRow).where(RunRow.study_id == study.id).order_by(RunRow.position)
    return list(session.scalars(query.options(artifacts.selectinload(ArtifactRow.scores))))


def _scores(run: RunRow) -> dict[str, Score]:
    trained, *evals = run.steps
    if trained.artifact is None or run.status == "diverged":
        return {}
    auto = run.settings["train"]["precision"] == "auto"
    precision = trained.artifact.facts["precision"] if auto else None
    return {
        step.metric: Score(score.value, step.basis, precision)
        for step in evals
        if step.metric and step.artifact
        for score in step.artifact.scores
    }


def read_results(name: str) -> Results:
    """The latest revision of the study with this name."""
    with transaction() as session:
        study = latest_revision(session, name)
        if study is None:
            names = session.scalars(select(StudyRow.name).distinct()).all()
            advice = hint(name, names) if names else "Start one with `mixlab run`."
            raise InputError(f"No study called '{name}' has been run in {home()}. {advice}")
        killed = study.status == "running" and not is_locked(study_lock(name))
        rows = _runs(session, study)
        notes = _step_notes(session, rows)

    scores: dict[str, dict[int, dict[str, Score]]] = {}
    runs = []
    for row in rows:
        measured = scores.setdefault(row.arm_name, {})[row.seed] = _scores(row)
        trained = row.steps[0].artifact
        fields = {key: getattr(row, key) for key in RunResult.model_fields if hasattr(row, key)}
        if killed and row.status in ("queued", "running"):
            fields["status"] = "failed"
        runs.append(
            RunResult(
                **fields,
                metrics={metric: score.value for metric, score in measured.items()},
                resumed_from=trained.facts["resumed_from"] if trained else None,
            )
        )
    effects = paired_effects(scores, {row.arm_name: row.baseline for row in rows if row.baseline})
    error = KILLED if killed else study.error
    return Results.model_validate(
        {
            **{key: getattr(study, key) for key in ("id", "name", "revision", "scale", "report")},
            "status": "failed" if killed else study.status,
            "error": error,
            "runs": runs,
            "effects": effects,
            "notes": [
                *([error] if error else []),
                *(f"{run.name} {run.status}: {run.error}" for run in runs if run.error),
                *notes,
                *(
                    f"Pairs were dropped from the effects because {reason}."
                    for reason in sorted({r for effect in effects for r in effect.dropped_because})
                ),
            ],
        }
    )


def _step_notes(session: Session, rows: list[RunRow]) -> list[str]:
    """What the runs' training steps, and the steps behind them, had to say."""
    todo = [(session.get_one(StepRow, r.steps[0].step_key), r.steps[0].artifact) for r in rows]
    notes, seen = [], set()
    for step, made in todo:
        if made and made.attempt_id not in seen:
            seen.add(made.attempt_id)
            notes += [f"{step.label}: {note}" for note in made.notes]
            todo += inputs_of(session, step, made).values()
    return notes


def write_report(results: Results) -> Path:
    from mixlab.analysis.report import render_report

    with transaction() as session:
        study = session.get_one(StudyRow, results.id)
        trained = {row.name: (row, row.steps[0].artifact) for row in _runs(session, study)}
        origins = [made.attempt.origin for _, made in trained.values() if made]

    def curve_of(run: RunResult) -> list[Row]:
        row, made = trained[run.name]
        return (
            with_names(read_curve(Artifacts().root / made.location), row.trained_on) if made else []
        )

    versions = {
        f"Trained by mixlab {origin['code_version']} with torch {origin['libraries']['torch']}, "
        f"on {origin['hardware']['device']} ({origin['hardware']['processor']})."
        for origin in origins
    }
    slug = re.sub(r"[^A-Za-z0-9]+", "-", results.name).strip("-")[:40] or "study"
    path = home() / "reports" / f"{slug}-{results.revision}-{results.id[:6]}.html"
    write_whole(path, render_report(results, study.text, sorted(versions), curve_of))
    return path
