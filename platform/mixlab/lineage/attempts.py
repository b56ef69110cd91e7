"""Records the attempts at steps and their artifacts, and finds an artifact's inputs."""

from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import ArtifactRow, AttemptRow, ScoreRow, StepRow, now
from mixlab.retry import with_retries
from mixlab.steps.origin import code_version
from mixlab.storage.artifacts import Artifact

INTERRUPTED = "The process that ran it was killed."
_MANIFEST_COLUMNS = {"digest", "location", "inputs", "files", "facts", "notes", "diverged"}


@with_retries
def begin_attempt(attempt: str, key: str, study_id: str) -> None:
    """Record a new attempt, and mark the step's other running attempts as killed.

    The caller holds the step's lock, so no other attempt can still be alive.
    """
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
    """Record the step's artifact, and cancel any attempt that still runs.

    The caller has the lock.
    """
    with transaction() as session:
        record_artifact(session, key, artifact)
        end_attempts(session, AttemptRow.step_key == key, "cancelled", "Another came first.")


def end_attempts(session: Session, which: Any, status: str, error: str | None = None) -> None:
    """Give this status to the running attempts that match the condition `which`."""
    running = update(AttemptRow).where(which, AttemptRow.status == "running")
    session.execute(running.values(status=status, error=error, ended_at=now()))


def record_artifact(session: Session, key: str, artifact: Artifact) -> None:
    """Copy an artifact's manifest into the database, unless it is there already."""
    if session.get(ArtifactRow, artifact.attempt):
        return
    attempt = session.get(AttemptRow, artifact.attempt)
    if attempt is None:
        session.add(attempt := AttemptRow(id=artifact.attempt, step_key=key))
    attempt.status = "diverged" if artifact.diverged else "finished"
    attempt.origin, attempt.ended_at, attempt.error = artifact.origin, now(), None
    attempt.artifact = ArtifactRow(
        **{name: getattr(artifact, name) for name in _MANIFEST_COLUMNS},
        scores=[ScoreRow(measure=name, value=value) for name, value in artifact.scores.items()],
    )
    session.flush()


def as_artifact(row: ArtifactRow) -> Artifact:
    return Artifact(
        attempt=row.attempt_id,
        **{name: getattr(row, name) for name in _MANIFEST_COLUMNS},
        scores={score.measure: score.value for score in row.scores},
        origin=row.attempt.origin,
    )


def inputs_of(
    session: Session, step: StepRow, made: ArtifactRow | None
) -> dict[str, tuple[StepRow, ArtifactRow | None]]:
    """Return a step's inputs by role, each with the exact artifact that `made` was built from."""
    found = {}
    for edge in step.inputs:
        query = select(ArtifactRow).join(AttemptRow).where(AttemptRow.step_key == edge.input_key)
        if made:
            query = query.where(ArtifactRow.digest == made.inputs[edge.role])
        found[edge.role] = (edge.input, session.scalar(query.order_by(AttemptRow.ended_at.desc())))
    return found
