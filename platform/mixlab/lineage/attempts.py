"""Records attempts and their artifacts, and follows them back to their inputs."""

from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import ArtifactRow, AttemptRow, ScoreRow, StepRow, now
from mixlab.retry import with_retries
from mixlab.steps.origin import code_version
from mixlab.storage.artifacts import Artifact

INTERRUPTED = "The process that ran it was killed."


@with_retries
def begin_attempt(attempt: str, key: str, study_id: str) -> None:
    """The caller holds the step's lock, so any other attempt still marked as running is dead."""
    with transaction() as session:
        end_attempts(session, AttemptRow.step_key == key, "failed", INTERRUPTED)
        origin = {"code_version": code_version()}
        session.merge(
            AttemptRow(id=attempt, step_key=key, study_id=study_id, status="running", origin=origin)
        )


@with_retries
def fail_attempt(attempt: str, error: str) -> None:
    with transaction() as session:
        end_attempts(session, AttemptRow.id == attempt, "failed", error)


@with_retries
def finish_attempt(key: str, artifact: Artifact) -> None:
    """The caller holds the step's lock. An attempt that is still running came second."""
    with transaction() as session:
        record_artifact(session, key, artifact)
        end_attempts(session, AttemptRow.step_key == key, "cancelled", "Another came first.")


def end_attempts(session: Session, which: Any, status: str, error: str | None = None) -> None:
    running = update(AttemptRow).where(which, AttemptRow.status == "running")
    session.execute(running.values(status=status, error=error, ended_at=now()))


def record_artifact(session: Session, key: str, artifact: Artifact) -> None:
    """Copies a manifest into the record, if it is not there yet."""
    if session.get(ArtifactRow, artifact.attempt):
        return
    attempt = session.get(AttemptRow, artifact.attempt)
    if attempt is None:
        session.add(attempt := AttemptRow(id=artifact.attempt, step_key=key))
    attempt.status = "diverged" if artifact.diverged else "finished"
    attempt.origin, attempt.ended_at, attempt.error = artifact.origin, now(), None
    attempt.artifact = ArtifactRow(
        **artifact.model_dump(include={"digest", "inputs", "files", "facts", "notes", "diverged"}),
        location=artifact.location,
        scores=[ScoreRow(measure=name, value=value) for name, value in artifact.scores.items()],
    )
    session.flush()


def as_artifact(row: ArtifactRow) -> Artifact:
    return Artifact(
        attempt=row.attempt_id,
        digest=row.digest,
        inputs=row.inputs,
        files=row.files,
        facts=row.facts,
        notes=row.notes,
        diverged=row.diverged,
        scores={score.measure: score.value for score in row.scores},
        origin=row.attempt.origin,
        location=row.location,
    )


def inputs_of(
    session: Session, step: StepRow, made: ArtifactRow | None
) -> dict[str, tuple[StepRow, ArtifactRow | None]]:
    """A step's inputs by role, each with the very artifact from which `made` was made."""
    found = {}
    for edge in step.inputs:
        query = select(ArtifactRow).join(AttemptRow).where(AttemptRow.step_key == edge.input_key)
        if made:
            query = query.where(ArtifactRow.digest == made.inputs[edge.role])
        found[edge.role] = (edge.input, session.scalar(query.order_by(AttemptRow.ended_at.desc())))
    return found
