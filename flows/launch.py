"""Runs a planned study from the caller's process, which stays light and stays in charge."""

import json
import os
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from mixlab.analysis.results import Results
from mixlab.cluster.guard import guarded_process, scratch_folder
from mixlab.cluster.hardware import require_ray
from mixlab.environment import home, service_environment
from mixlab.errors import DiskFullError, InputError, MixlabError, UnavailableError, root_cause
from mixlab.flows.execution import PAUSED, Event
from mixlab.lineage.attempts import end_attempts
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.locks import lock, study_lock
from mixlab.lineage.db.tables import AttemptRow, JobRow, StudyRow
from mixlab.lineage.recorder import StudyRecorder, end_study
from mixlab.lineage.results import read_results
from mixlab.planning.plan import Plan, find_artifacts
from mixlab.redaction import describe
from mixlab.report.finalize import StudyEnding, finalize_study, write_report
from mixlab.retry import with_retries
from mixlab.storage.folder import is_full
from mixlab.tracking.mlflow_logger import tracking_digest

MAX_TRIES = 5
"""How often a job from the queue is started, if its processes keep dying or losing a service."""
MAX_DRIVES = 3
"""How often the flow is started to make a damaged input again, or with a new Ray of its own."""


class StudyInterrupted(KeyboardInterrupt):
    """Ctrl-C, once the study has been wound up."""

    def __init__(self, results: Results) -> None:
        super().__init__()
        self.results = results


def run_plan(
    plan: Plan,
    watch: Callable[[Event], None] = lambda event: None,
    *,
    job: JobRow | None = None,
    leaving: threading.Event | None = None,
) -> Results:
    """Does what is not cached, and writes the report. Ctrl-C raises Interrupted, afterwards.

    Setting `leaving` stops the study and puts its job back in the queue.
    """
    name = plan.study.name
    waiting = {"stage": f"Waiting for another run of {name} to end"}
    with lock(study_lock(name), lambda: watch(waiting), patient=False) as lock_fd:
        record = with_retries(StudyRecorder)(plan, job)
        launch = _Launch(record, lock_fd, watch, leaving or threading.Event())
        try:
            try:
                launch.do_steps(retried=bool(job and job.tries < MAX_TRIES))
            except KeyboardInterrupt:
                launch.interrupted, launch.ending.stopped = True, "cancelled"
            results = launch.wind_up()
        except Exception as error:
            _record_failure(record, describe(root_cause(error)))
            raise
    if launch.refused:
        raise InputError(launch.ending.error)
    if launch.interrupted:
        raise StudyInterrupted(results)
    return results


def _record_failure(record: StudyRecorder, cause: str) -> None:
    """For a study that could not be wound up. Lineage is asked once, as it may be the cause."""
    with suppress(MixlabError, OSError), transaction() as session:
        row = session.get_one(StudyRow, record.id)
        if row.status == "running":
            end_study(session, row, "queued" if row.is_due else "failed", cause)


class _Launch:
    def __init__(
        self,
        record: StudyRecorder,
        lock: int,
        watch: Callable[[Event], None],
        leaving: threading.Event,
    ) -> None:
        self.record, self.plan = record, record.plan
        self.lock, self.watch, self.leaving = lock, watch, leaving
        self.log = home() / "logs" / f"{record.id}.log"
        self.ending = StudyEnding()
        self.heard: set[str] = set()
        """The kinds of event that the last driver sent."""
        self.interrupted = self.refused = False
        self.outage: str | None = None
        """The service that the driver or a worker is waiting for."""

    def do_steps(self, *, retried: bool) -> None:
        if (given := self.record.given_flow_run) and not self.record.row().flow_run_id:
            self.record.note(flow_run_id=given)  # so that it is ended even if no driver starts
        drives = 0
        while True:
            self.plan.artifacts = find_artifacts(self.plan.nodes, patient=True)
            self.record.update_runs(None, {}, "queued")
            if not self.plan.pending and not self.record.given_flow_run:
                return
            if is_full(home()):
                return
            self.ending = ending = StudyEnding()
            status = self._drive(None)
            if ending.stopped:
                return
            if "paused" in self.heard:
                self._end_attempts("cancelled", "The study was paused.")
                if self.record.job:  # the queue goes on with other studies
                    ending.stopped, ending.error = "queued", PAUSED
                    return
                continue  # the next driver waits for Resume
            drives += 1
            own_ray_stopped = "ray_stopped" in self.heard and not os.environ.get("RAY_ADDRESS")
            if own_ray_stopped and drives < MAX_DRIVES:
                self._end_attempts("failed", "Ray stopped.")
                self.watch({"note": "Ray stopped, and is started again."})
            elif status or "unavailable" in self.heard:
                if "unavailable" not in self.heard:
                    ending.error = _why_dead(status)
                ending.stopped = "queued" if retried else None
                return
            elif "damaged" not in self.heard or drives == MAX_DRIVES:
                return

    @with_retries
    def _end_attempts(self, status: str, error: str) -> None:
        with transaction() as session:
            end_attempts(session, AttemptRow.study_id == self.record.id, status, error)

    def wind_up(self) -> Results:
        """The study is closed last, so whoever sees it ended finds its report and MLflow done."""
        record, ending = self.record, self.ending
        if self.heard or self.interrupted:
            waited = "unavailable" in self.heard
            self.plan.artifacts = find_artifacts(self.plan.nodes, patient=not waited)
        if self.plan.pending and ending.stopped != "cancelled" and is_full(home()):
            # Prefect's server, MLflow and Ray each fail in words of their own.
            ending.error, ending.stopped = str(DiskFullError.at(home())), None
        status, error = ending.final_status(self.plan)
        if error and not self.refused and error != PAUSED:
            ending.error = error = f"{error} The log is {self.log}."
        results = finalize_study(record, ending)
        if status != "queued" and ("reported" not in self.heard or status != "finished"):
            results = write_report(record, results)
        row = record.row()
        tried = "reported" in self.heard or (self.interrupted and not row.flow_run_id)
        behind = row.flow_run_id or row.tracked != tracking_digest(self.plan)
        if behind and not tried and status != "queued":
            self._drive(results)
        record.close(status, error)
        return with_retries(read_results)(record.id, by_id=True)

    def _drive(self, ended: Results | None) -> int:
        """Returns the driver's exit status. With `ended`, it only puts MLflow and Prefect right."""
        scratch, self.heard = scratch_folder(), {"started"}
        self.log.parent.mkdir(exist_ok=True)
        (scratch / "task.pickle").write_bytes(pickle.dumps((self.record, ended)))
        command = [sys.executable, "-P", "-m", "mixlab.flows.driver", str(scratch)]
        environment, done = service_environment(), threading.Event()
        with (
            self.log.open("ab") as log,
            guarded_process(
                command, environment=environment, scratch=scratch, log=log, keep=[self.lock]
            ) as guard,
        ):
            assert guard.stdout is not None
            if not ended:
                threading.Thread(target=self._mind, args=[guard.stdin, done], daemon=True).start()
            try:
                for event in map(json.loads, guard.stdout):
                    self._hear(event)
            except KeyboardInterrupt:
                self.watch({"stage": "Stopping"})
                raise
            finally:
                done.set()
        return guard.returncode

    def _hear(self, event: Event) -> None:
        self.heard = self.heard | event.keys()
        if event.get("error"):
            self.ending.failures[event["key"]] = event["error"]
        elif "refused" in event:
            self.refused, self.ending.error = True, event["refused"]
        elif cause := event.get("crashed") or event.get("unavailable"):
            self.ending.error = cause
        elif "cancelled" in event:
            self.ending.stopped = "cancelled"
        elif "paused" in event:
            self.record.given_flow_run = event["paused"]
        if "outage" in event or "key" in event:
            self.outage = event.get("outage")
        self.watch(event)

    def _mind(self, driver: IO[bytes], done: threading.Event) -> None:
        """Closing the driver's input stops it, and has it killed if it has not ended in seconds."""
        shown, away = None, False
        while not done.wait(0.5):
            cancelled = self.ending.stopped == "cancelled"
            try:
                cancelled |= self.record.is_cancelled()
                if (outage := self.outage) != shown and not done.is_set():
                    self.record.note(error=outage)
                    shown = outage
                away = False
            except MixlabError as error:
                if not away and isinstance(error, UnavailableError):
                    self.watch({"note": f"{describe(error)} Running steps go on without it."})
                away = True
            if done.is_set():
                return
            if cancelled or self.leaving.is_set():
                self.ending.stopped = "cancelled" if cancelled else "queued"
            if self.ending.stopped or self.heard & {"paused", "unavailable"}:
                driver.close()
                return


def _why_dead(status: int) -> str:
    """Ray ends a process that has lost the cluster's head."""
    try:
        require_ray()
    except UnavailableError as error:
        return describe(error)
    return f"The flow's process died with status {status}."
