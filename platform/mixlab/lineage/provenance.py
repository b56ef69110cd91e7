"""Traces a run back to its sources, and a source or step forward to everything that used it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from mixlab.data.sources.locations import full_address
from mixlab.errors import InputError, NotFoundError
from mixlab.lineage.attempts import as_artifact, inputs_of
from mixlab.lineage.db.database import in_batches, transaction
from mixlab.lineage.db.tables import (
    ArtifactRow,
    RunRow,
    RunStepRow,
    SourceRow,
    StepInputRow,
    StepRow,
    StudyRow,
    StudyStepRow,
)
from mixlab.storage import artifact_storage


def _complete_prefix(session: Session, column: Any, prefix: str) -> str | None:
    """Return the one value of the column that starts with this hexadecimal prefix, or None."""
    if not re.fullmatch("[0-9a-f]{4,64}", prefix):
        return None
    # A range, unlike LIKE, is answered from the index.
    query = select(column).where(column >= prefix, column < f"{prefix}g").distinct().limit(2)
    found: list[str] = list(session.scalars(query.order_by(column)))
    if len(found) > 1:
        raise InputError(f"Several ids start with '{prefix}'. Give more of it.")
    return found[0] if found else None


def find_run(session: Session, prefix: str, study_id: str | None = None) -> RunRow:
    """Return the run whose id starts with the prefix.

    Several studies may share a run. The one with this id is preferred, then one that has the model,
    then a kept one, then the latest.
    """
    if (run_id := _complete_prefix(session, RunRow.id, prefix)) is None:
        raise NotFoundError(f"No run has the id '{prefix}'. `mixlab results NAME` lists a study's.")
    query = select(RunRow).where(RunRow.id == run_id).order_by(RunRow.number.desc())
    rows = session.scalars(query.filter_by(study_id=study_id)).all() or session.scalars(query).all()
    return max(rows, key=lambda row: (row.steps[0].artifact_id is not None, row.study.kept))


def _source_keys(session: Session, address: str) -> list[str]:
    """Return a step key for each version of the source that has been read at this address."""
    with suppress(ValueError):
        if address.isprintable():
            query = select(SourceRow.step_key).filter_by(address=full_address(address, Path.cwd()))
            return list(session.scalars(query.order_by(SourceRow.step_key)))
    return []


def trace_lineage(identifier: str) -> dict[str, Any]:
    """Return the lineage of a run's id, a step's key or a source's address, nearest step first."""
    with transaction(write=False) as session:
        found: dict[str, Any] = {"run": None, "used_by": None}
        todo: list[tuple[StepRow, ArtifactRow | None]] = []
        key = _complete_prefix(session, StepRow.key, identifier)
        if keys := [key] if key else _source_keys(session, identifier):
            for step in (session.get_one(StepRow, each) for each in keys):
                outputs = [attempt.artifact for attempt in step.attempts if attempt.artifact]
                todo.append((step, outputs[-1] if outputs else None))
            found["used_by"] = _uses(session, keys)
        elif not re.fullmatch("[0-9a-f]*", identifier):
            raise NotFoundError(
                f"'{identifier}' is not a run's id, a step's key, or the path of a source that a "
                "study has used. `mixlab results NAME` lists a study's runs."
            )
        else:
            run = find_run(session, identifier)
            found["run"] = _run(run) | {"tokens": run.tokens, "settings": run.settings}
            todo = [(session.get_one(StepRow, s.step_key), s.artifact) for s in run.steps[::-1]]
        steps: dict[str, Any] = {}
        for step, made in todo:
            if step.key not in steps:
                steps[step.key] = _describe(session, step, made)
                todo += inputs_of(session, step, made).values()
        return found | {"steps": list(steps.values())}


def _run(run: RunRow) -> dict[str, Any]:
    study = {"study": run.study.name, "study_id": run.study_id, "revision": run.study.revision}
    return {name: getattr(run, name) for name in ("id", "name", "arm", "seed", "status")} | study


def _select_in(
    session: Session, query: Any, column: Any, values: Iterable[object]
) -> Iterator[Any]:
    """Yield the rows whose column has one of the values.

    Postgres answers a list of values from an index, whereas it would scan for a subquery.
    """
    for batch in in_batches(values):
        yield from session.scalars(query.where(column.in_(batch)))


def _uses(session: Session, keys: list[str]) -> dict[str, Any]:
    """Return the steps that depend on these, however indirectly, and their runs and studies."""
    reached, fresh, readers = set(keys), set(keys), select(StepInputRow.step_key)
    while fresh := set(_select_in(session, readers, StepInputRow.input_key, fresh)) - reached:
        reached |= fresh
    steps = _select_in(session, select(StepRow), StepRow.key, reached - {*keys})
    numbers = set(_select_in(session, select(RunStepRow.run_number), RunStepRow.step_key, reached))
    runs = _select_in(
        session, select(RunRow).options(joinedload(RunRow.study)), RunRow.number, numbers
    )
    ids = select(StudyStepRow.study_id).where(StudyStepRow.step_key.in_(keys))
    studies = select(StudyRow).where(StudyRow.id.in_(ids)).order_by(StudyRow.created_at)
    return {
        "steps": [
            {"key": step.key, "kind": step.kind, "name": step.label}
            for step in sorted(steps, key=lambda step: (step.kind, step.label, step.key))
        ],
        "runs": [_run(run) for run in sorted(runs, key=lambda run: run.number)],
        "studies": [
            {"id": study.id, "name": study.name, "revision": study.revision}
            for study in session.scalars(studies)
        ],
    }


def _describe(session: Session, step: StepRow, made: ArtifactRow | None) -> dict[str, Any]:
    addresses = select(SourceRow.address).filter_by(step_key=step.key).order_by(SourceRow.address)
    return {
        "key": step.key,
        "kind": step.kind,
        "version": step.version,
        "name": step.label,
        "settings": step.settings,
        "sources": list(session.scalars(addresses)),
        "inputs": {edge.role: edge.input_key for edge in step.inputs},
        "artifact": made
        and as_artifact(made).model_dump(exclude={"etags", "claimed"})
        | {"folder": artifact_storage().address(made.location)},
        "attempts": [
            {
                "id": attempt.id,
                "status": attempt.status,
                "error": attempt.error,
                "started_at": attempt.started_at.isoformat(),
                "ended_at": attempt.ended_at and attempt.ended_at.isoformat(),
                **attempt.origin,
            }
            for attempt in step.attempts
        ],
    }
