"""Run the queued studies, a few at a time, and clean up after those whose process died."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import select, update

from mixlab.cluster.hardware import require_ray
from mixlab.errors import MixlabError, UnavailableError
from mixlab.flows.deployments import DeploymentPoller, create_flow_run
from mixlab.flows.execution import PAUSED, Progress
from mixlab.flows.flow_runs import FlowRunMonitor, FlowRunStatus, end_flow_run, mark_queued
from mixlab.flows.launch import MAX_TRIES, reconcile, run_plan
from mixlab.lineage import queue
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.locks import is_held, last_failure, lock, study_lock
from mixlab.lineage.db.tables import JobRow, StudyRow
from mixlab.lineage.queue import SourceBackoff, SourceUnavailableError, plan_job, plan_revision
from mixlab.lineage.recorder import KILLED, is_revision
from mixlab.lineage.results import read_results
from mixlab.local.recording import fail_study
from mixlab.redaction import describe

log = logging.getLogger("mixlab")


class JobFlowRuns:
    """Gives each queued job a Prefect flow run, and obeys that run's Cancel and Pause buttons."""

    def __init__(self, is_active: Callable[[JobRow], bool]) -> None:
        self.is_active, self.monitor = is_active, FlowRunMonitor()
        self.paused: set[int] = set()
        """The numbers of the paused jobs, which may not start."""

    def follow_waiting_jobs(self) -> None:
        """Apply the status of each waiting job's flow run to that job."""
        jobs = [job for job in queue.jobs() if not job.cancelled and not self.is_active(job)]
        statuses = self.monitor.statuses([self._flow_run(job) for job in jobs])
        waiting = {job.number for job in queue.jobs()}
        for job in jobs:
            if job.number in waiting and not self.is_active(job):
                self._follow(job, statuses[self._flow_run(job)])

    def may_start(self, job: JobRow) -> bool:
        return self._follow(job, self.monitor.status(self._flow_run(job)))

    def drop(self, job: JobRow, status: str, error: str | None = None) -> None:
        """End a job that no process is running, both in Prefect and in the queue."""
        try:
            end_flow_run(self._flow_run(job), status, error)
        except Exception as failure:
            log.warning("Prefect was not told: %s", describe(failure))
        queue.drop(job, status, error)
        self.forget(job)

    def forget(self, job: JobRow) -> None:
        self.paused.discard(job.number)
        self.monitor.forget(job.flow_run_id or "")

    def _flow_run(self, job: JobRow) -> str:
        """Return the id of the job's flow run, which is created once even if two threads ask."""
        if job.flow_run_id is None:
            title = f"{job.study.name} revision {job.study.revision}"
            self.monitor.remember(made := create_flow_run(job.study_id, title, f"job {job.number}"))
            job.flow_run_id = str(made.id)
            with transaction() as session:
                row = update(JobRow).where(JobRow.number == job.number)
                session.execute(row.values(flow_run_id=job.flow_run_id))
        return job.flow_run_id

    def _follow(self, job: JobRow, status: FlowRunStatus) -> bool:
        """Apply the flow run's status to the job, and return whether the job may start."""
        if status == "cancelled":
            self.drop(job, "cancelled")
        elif status == "paused":
            if job.number not in self.paused:
                queue.explain_wait(job, PAUSED)
            self.paused.add(job.number)
        else:
            if status == "lost":
                job.flow_run_id = None
                self._flow_run(job)
            elif status != "queued":
                mark_queued(self._flow_run(job))
            if job.study.error == PAUSED:
                queue.explain_wait(job, "It was resumed, and waits for its turn.")
            self.paused.discard(job.number)
            return True
        return False


def _is_free(name: str) -> bool:
    with transaction(write=False) as session:
        return not is_held(session, study_lock(name))


class Runner:
    """Runs the queue on background threads of `mixlab serve`."""

    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self.shutdown = threading.Event()
        self._active: dict[int, tuple[str, threading.Thread]] = {}
        self._flow_runs = JobFlowRuns(lambda job: job.number in self._active)
        self._poller, self._backoff = DeploymentPoller(self._flow_runs.monitor), SourceBackoff()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the queue during the block. At its end, running studies stop and are queued again."""
        threading.Thread(target=self._run_queue, daemon=True).start()
        try:
            yield
        finally:
            self.shutdown.set()
            for _, thread in list(self._active.values()):
                thread.join(30)

    def _run_queue(self) -> None:
        """Run the queue while holding its lock. Other servers on the same database stand by."""

        def start_loops() -> None:
            with lock("runner", lambda: log.info("Another server runs the queue. Standing by.")):
                for loop in (
                    (self._poller.enqueue_due_runs, 2),
                    (self._flow_runs.follow_waiting_jobs, 2),
                    (self._reconcile_dead, 5),
                ):
                    threading.Thread(target=self._repeat, args=loop, daemon=True).start()
                self._repeat(self._start_due, 0.5)

        self._repeat(start_loops, 5)

    def _repeat(self, action: Callable[[], None], seconds: float) -> None:
        """Call the action at this interval until shutdown, and log each new error once."""
        last_error = None
        while not self.shutdown.is_set():
            try:
                action()
                last_error = None
            except Exception as error:
                if last_error != (last_error := describe(error)):
                    log.warning("%s Trying again.", last_error)
            self.shutdown.wait(seconds)

    def _start_due(self) -> None:
        self._active = {n: pair for n, pair in self._active.items() if pair[1].is_alive()}
        for job in queue.jobs():
            name = job.study.name
            if job.number in self._active or self.shutdown.is_set():
                continue
            if job.cancelled:
                self._flow_runs.drop(job, "cancelled")
            elif job.number in self._flow_runs.paused or not self._backoff.is_due(job.number):
                continue
            elif len(self._active) < self.concurrency:
                busy = name in (other for other, _ in self._active.values())
                if not busy and _is_free(name):
                    thread = threading.Thread(target=self._run_job, args=[job], daemon=True)
                    thread.start()
                    self._active[job.number] = (name, thread)

    def _run_job(self, job: JobRow) -> None:
        title = f"{job.study.name!r} ({job.study_id})"
        try:
            if self._flow_runs.may_start(job):
                self._run(job, title)
        except UnavailableError as error:
            if (cause := describe(error)) != job.study.error:
                log.warning("%s waits: %s", title, cause)
                with suppress(UnavailableError):
                    queue.explain_wait(job, cause)
            # The outage affects every study, so this one keeps its slot.
            if not isinstance(error, SourceUnavailableError):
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
        plan = self._backoff.plan(job.number, lambda: plan_job(job))
        if not plan.is_finished:
            require_ray()
        queue.count_try(job)
        log.info("Running %s", title)
        results = run_plan(plan, log_notes, job=job, shutdown=self.shutdown)
        if self.shutdown.is_set() or results.error == PAUSED:
            queue.count_try(job, -1)
        if results.status != "queued":
            self._flow_runs.forget(job)
        log.info("%s is %s", title, results.status)

    def _reconcile_dead(self) -> None:
        """Reconcile the studies whose process died before it recorded how they ended.

        A study keeps its flow run's id until both MLflow and Prefect have its final state.
        """
        unsettled = StudyRow.flow_run_id.is_not(None) | (StudyRow.status == "running")
        with transaction(write=False) as session:
            found = session.scalars(select(StudyRow).where(unsettled)).all()
            studies = [study for study in found if not study.is_due]
        for study in studies:
            if _is_free(study.name):
                plan = None
                with suppress(MixlabError):  # It may have run on a machine with other files.
                    plan = plan_revision(study.id)
                with lock(study_lock(study.name)):
                    if not fail_study(study.id, last_failure(study_lock(study.name)) or KILLED):
                        same = plan if plan and is_revision(study, plan) else None
                        reconcile(read_results(study.id, by_id=True), same)
