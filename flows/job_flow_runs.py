"""Keeps the queue and Prefect in step: each job has a flow run, whose Cancel and Pause it obeys."""

import logging
from collections.abc import Callable

from sqlalchemy import update

from mixlab.flows.deployments import create_flow_run
from mixlab.flows.execution import PAUSED
from mixlab.flows.flow_runs import (
    FlowRunMonitor,
    FlowRunStatus,
    end_flow_run,
    queued_state,
    set_waiting_state,
)
from mixlab.lineage import queue
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import JobRow
from mixlab.redaction import describe

log = logging.getLogger("mixlab")


class JobFlowRuns:
    def __init__(self, is_active: Callable[[JobRow], bool]) -> None:
        self.is_active, self.monitor = is_active, FlowRunMonitor()
        self.paused: set[int] = set()
        """The numbers of the jobs that may not start."""

    def follow_waiting_jobs(self) -> None:
        jobs = [job for job in queue.jobs() if not job.cancelled and not self.is_active(job)]
        standings = self.monitor.statuses([self._flow_run(job) for job in jobs])
        waiting = {job.number for job in queue.jobs()}
        for job in jobs:
            if job.number in waiting and not self.is_active(job):
                self._follow(job, standings[self._flow_run(job)])

    def may_start(self, job: JobRow) -> bool:
        return self._follow(job, self.monitor.status(self._flow_run(job)))

    def drop(self, job: JobRow, status: str, error: str | None = None) -> None:
        """Ends a job that no process is running."""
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
        """Makes it if there is none. Two threads that both do so get the same one."""
        if job.flow_run_id is None:
            title = f"{job.study.name} revision {job.study.revision}"
            self.monitor.remember(made := create_flow_run(job.study_id, title, f"job {job.number}"))
            job.flow_run_id = str(made.id)
            with transaction() as session:
                row = update(JobRow).where(JobRow.number == job.number)
                session.execute(row.values(flow_run_id=job.flow_run_id))
        return job.flow_run_id

    def _follow(self, job: JobRow, standing: FlowRunStatus) -> bool:
        """Returns whether the job may start."""
        if standing == "cancelled":
            self.drop(job, "cancelled")
        elif standing == "paused":
            if job.number not in self.paused:
                queue.explain_wait(job, PAUSED)
            self.paused.add(job.number)
        else:
            if standing == "lost":
                job.flow_run_id = None
                self._flow_run(job)
            elif standing != "queued":
                set_waiting_state(self._flow_run(job), queued_state())
            if job.study.error == PAUSED:
                queue.explain_wait(job, "It was resumed, and waits for its turn.")
            self.paused.discard(job.number)
            return True
        return False
