"""Keeps the queue of studies for `mixlab serve` in the database, where it survives restarts."""

from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session, joinedload

from mixlab.errors import MixlabError, UnavailableError
from mixlab.lineage.binding import Installation, bind, claim_study
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.locks import is_running
from mixlab.lineage.db.tables import UNENDED, JobRow, RequestRow, StudyRow
from mixlab.lineage.recorder import end_study, ensure_revision
from mixlab.lineage.results import study_by_id
from mixlab.lineage.study_names import identify
from mixlab.planning.plan import Plan
from mixlab.retry import with_retries
from mixlab.variables import variables


class QueueFullError(MixlabError):
    pass


class KeyReusedError(MixlabError):
    pass


class IdempotentRequest(NamedTuple):
    key: str
    """The client's Idempotency-Key."""
    digest: str
    """A digest of everything that the client sent with the key."""


def _earlier_submission(session: Session, request: IdempotentRequest | None) -> str | None:
    if request is None or (earlier := session.get(RequestRow, request.key)) is None:
        return None
    if earlier.digest != request.digest:
        raise KeyReusedError("This Idempotency-Key came with another study. Use a new key.")
    return earlier.study_id


def find_earlier_submission(request: IdempotentRequest | None) -> str | None:
    """Return the id of the study that this same request created before, if it did."""
    with transaction(write=False) as session:
        return _earlier_submission(session, request)


def _free_slots(session: Session) -> int:
    waiting = session.scalar(select(func.count()).where(~JobRow.cancelled)) or 0
    return max(0, int(variables().max_queue) - waiting)


def free_slots() -> int:
    with transaction(write=False) as session:
        return _free_slots(session)


def submit(
    plan: Plan, request: IdempotentRequest | None = None, flow_run_id: str | None = None
) -> str:
    """Queue a study and return its id.

    One that is already waiting or running is not added again.
    """
    database_id = bind(installation := Installation())
    with transaction() as session:
        if known := _earlier_submission(session, request):
            return known
        row = ensure_revision(session, identify(session, plan))
        if flow_run_id or not row.is_due:
            if not _free_slots(session):
                raise QueueFullError("The queue is full. Submit again when a study has ended.")
            row.jobs.append(JobRow(flow_run_id=flow_run_id, only_data=not plan.runs))
            if row.status != "running":
                row.status, row.error = "queued", None
                for run in row.runs:
                    if not run.cached:
                        run.status, run.error = "queued", None
        if request:
            session.add(RequestRow(key=request.key, digest=request.digest, study_id=row.id))
    with suppress(UnavailableError):  # The study claims its steps again when it starts.
        claim_study(installation, database_id, row.id)
    return row.id


def cancel(study_id: str) -> None:
    """Cancel a waiting study at once. A running one stops within seconds, wherever it runs."""
    with transaction() as session:
        row = study_by_id(session, study_id)
        for job in row.jobs:
            job.cancelled = True
        if is_running(session, row):
            row.cancel_requested = True
        elif row.status in UNENDED:
            end_study(session, row, "cancelled", None)


def jobs() -> list[JobRow]:
    """Return the queue's jobs, oldest first."""
    with transaction(write=False) as session:
        query = select(JobRow).options(joinedload(JobRow.study)).order_by(JobRow.number)
        return list(session.scalars(query))


def explain_wait(job: JobRow, cause: str) -> None:
    """Put the cause of a wait in the queued study's `error`, where it stays until it starts."""
    with transaction() as session:
        if (row := session.get_one(StudyRow, job.study_id)).status == "queued":
            row.error = cause


@with_retries
def drop(job: JobRow, status: str, error: str | None = None) -> None:
    """Remove a job that no process is running, and end its study unless another job has it."""
    with transaction() as session:
        session.execute(delete(JobRow).where(JobRow.number == job.number))
        row = session.get_one(StudyRow, job.study_id)
        if row.status in UNENDED and not (is_running(session, row) or row.is_due):
            end_study(session, row, status, error)


@with_retries
def count_try(job: JobRow, change: int = 1) -> None:
    with transaction() as session:
        if row := session.get(JobRow, job.number):
            row.tries = job.tries + change
    job.tries += change
