"""Runs the queue's studies, a few at a time, and tidies up after those whose process died."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import select

from mixlab.cluster.hardware import require_ray
from mixlab.errors import MixlabError, UnavailableError
from mixlab.flows.deployments import DeploymentPoller
from mixlab.flows.execution import PAUSED, Progress
from mixlab.flows.job_flow_runs import JobFlowRuns
from mixlab.flows.launch import MAX_TRIES, run_plan
from mixlab.flows.recovery import reconcile
from mixlab.flows.source_backoff import SourceBackoff, SourceUnavailableError
from mixlab.lineage import queue
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.locks import is_held, last_failure, lock, study_lock
from mixlab.lineage.db.tables import JobRow, StudyRow
from mixlab.lineage.recorder import KILLED, end_study, is_revision
from mixlab.lineage.results import read_results
from mixlab.lineage.revisions import plan_job, plan_revision
from mixlab.planning.plan import Plan
from mixlab.redaction import describe

log = logging.getLogger("mixlab")


def _is_free(name: str) -> bool:
    with transaction(write=False) as session:
        return not is_held(session, study_lock(name))


class Runner:
    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self.shutdown = threading.Event()
        self._active: dict[int, tuple[str, threading.Thread]] = {}
        self._flow_runs = JobFlowRuns(lambda job: job.number in self._active)
        self._intake, self._waits = DeploymentPoller(self._flow_runs.monitor), SourceBackoff()

    @contextmanager
    def running(self) -> Iterator[None]:
        """When the block ends, running studies are stopped and go back in the queue."""
        threading.Thread(target=self._lead, daemon=True).start()
        try:
            yield
        finally:
            self.shutdown.set()
            for _, thread in list(self._active.values()):
                thread.join(30)

    def _lead(self) -> None:
        """Of several servers on one database, one runs the queue and the others stand by."""

        def duties() -> None:
            with lock("runner", lambda: log.info("Another server runs the queue. Standing by.")):
                for duty, seconds in (
                    (self._intake.enqueue_due_runs, 2),
                    (self._flow_runs.follow_waiting_jobs, 2),
                    (self._tidy, 5),
                ):
                    threading.Thread(target=self._repeat, args=[duty, seconds], daemon=True).start()
                self._repeat(self._start_due, 0.5)

        self._repeat(duties, 5)

    def _repeat(self, duty: Callable[[], None], seconds: float) -> None:
        trouble = None
        while not self.shutdown.is_set():
            try:
                duty()
                trouble = None
            except Exception as error:
                if trouble != (trouble := describe(error)):
                    log.warning("%s Trying again.", trouble)
            self.shutdown.wait(seconds)

    def _start_due(self) -> None:
        self._active = {n: pair for n, pair in self._active.items() if pair[1].is_alive()}
        for job in queue.jobs():
            name = job.study.name
            if job.number in self._active or self.shutdown.is_set():
                continue
            if job.cancelled:
                self._flow_runs.drop(job, "cancelled")
            elif job.number in self._flow_runs.paused or not self._waits.is_due(job.number):
                continue
            elif len(self._active) < self.concurrency:
                busy = name in (other for other, _ in self._active.values())
                if not busy and _is_free(name):
                    thread = threading.Thread(target=self._work, args=[job], daemon=True)
                    thread.start()
                    self._active[job.number] = (name, thread)

    def _work(self, job: JobRow) -> None:
        title = f"{job.study.name!r} ({job.study_id})"
        try:
            if self._flow_runs.may_start(job):
                self._run(job, title)
        except UnavailableError as error:
            if (cause := describe(error)) != job.study.error:
                log.warning("%s waits: %s", title, cause)
                with suppress(UnavailableError):
                    queue.explain_wait(job, cause)
            if not isinstance(error, SourceUnavailableError):  # no other study could use its place
                self.shutdown.wait(5)
        except Exception as error:
            log.error("%s failed: %s", title, describe(error))
            self._flow_runs.drop(job, "failed", describe(error))

    def _run(self, job: JobRow, title: str) -> None:
        def log_notes(event: Progress) -> None:
            if "note" in event:
                log.info("%s: %s", title, event["note"])

        if job.tries >= MAX_TRIES:
            last = (
                job.study.error or last_failure(study_lock(job.study.name)) or "Its process died."
            )
            raise MixlabError(f"{last} It has stopped {MAX_TRIES} times. Submit it again to go on.")
        plan = self._waits.plan(job.number, lambda: plan_job(job))
        if plan.pending:
            require_ray()
        queue.count_try(job)
        log.info("Running %s", title)
        results = run_plan(plan, log_notes, job=job, shutdown=self.shutdown)
        if self.shutdown.is_set() or results.error == PAUSED:
            queue.count_try(job, -1)
        if results.status != "queued":
            self._flow_runs.forget(job)
        log.info("%s is %s", title, results.status)

    def _tidy(self) -> None:
        """A study keeps its flow run's id until both MLflow and Prefect have its ending."""
        unsettled = StudyRow.flow_run_id.is_not(None) | (StudyRow.status == "running")
        with transaction(write=False) as session:
            found = session.scalars(select(StudyRow).where(unsettled)).all()
            studies = [study for study in found if not study.is_due]
        for study in studies:
            if _is_free(study.name):
                plan = None
                with suppress(MixlabError):  # it was run from a machine with other files
                    plan = plan_revision(study.id)
                with lock(study_lock(study.name)):
                    _settle(study.id, plan if plan and is_revision(study, plan) else None)


def _settle(study_id: str, plan: Plan | None) -> None:
    with transaction() as session:
        row = session.get_one(StudyRow, study_id)
        if row.is_due:
            return
        if row.status == "running":
            end_study(session, row, "failed", last_failure(study_lock(row.name)) or KILLED)
    reconcile(read_results(study_id, by_id=True), plan)
