"""Run a planned study through a driver subprocess, and end the study however the driver ends."""

import os
import threading

from mixlab.analysis.results import Results
from mixlab.cluster.child import Child, Failure, start_child
from mixlab.cluster.hardware import require_ray
from mixlab.environment import home, service_environment
from mixlab.errors import DiskFullError, InputError, MixlabError, UnavailableError
from mixlab.flows.execution import PAUSED, Event, Notice
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import JobRow, StudyRow
from mixlab.lineage.recorder import StudyRecorder
from mixlab.local.recording import finish_study, open_study
from mixlab.local.training_progress import record_progress
from mixlab.planning.plan import Plan, find_artifacts
from mixlab.redaction import describe
from mixlab.report.finalize import StudyEnding
from mixlab.report.study_results import StudyResults
from mixlab.steps.attempt import Send
from mixlab.storage.folder import is_full
from mixlab.tracking.mlflow_logger import MlflowLogger, tracking_digest
from mixlab.tracking.tracker import Tracker
from mixlab.tracking.wandb_logger import log_to_wandb

MAX_TRIES = 5
"""How often a job from the queue is started, if its processes keep dying or losing a service."""
MAX_DRIVERS = 3
"""How many drivers are started to make a damaged input again, or to replace a local Ray."""


class StudyInterrupted(KeyboardInterrupt):
    """A Ctrl-C, which is raised again with the results once the study has been ended."""

    def __init__(self, results: Results) -> None:
        super().__init__()
        self.results = StudyResults.of(results)


def run_plan(
    plan: Plan,
    send: Send = lambda event: None,
    *,
    job: JobRow | None = None,
    shutdown: threading.Event | None = None,
) -> Results:
    """Run the steps that are not cached, write the report, and return the results.

    Ctrl-C ends the study and then raises StudyInterrupted. Setting `shutdown` stops the study and
    puts its job back in the queue.
    """
    with (
        log_to_wandb(plan, send) as send,
        open_study(plan, send, job) as (recorder, lock),
        record_progress(recorder, send) as send,
    ):
        launcher = _Launcher(recorder, lock, send, shutdown or threading.Event())
        try:
            launcher.run_steps(may_requeue=bool(job and job.tries < MAX_TRIES))
        except KeyboardInterrupt:
            launcher.interrupted, launcher.ending.stopped = True, "cancelled"
        results = launcher.finish()
    if launcher.refused:
        raise InputError(launcher.ending.error)
    if launcher.interrupted:
        raise StudyInterrupted(results)
    return results


class _Launcher:
    def __init__(
        self, recorder: StudyRecorder, lock: int, send: Send, shutdown: threading.Event
    ) -> None:
        self.recorder, self.plan = recorder, recorder.plan
        self.lock, self.send, self.shutdown = lock, send, shutdown
        self.log = home() / "logs" / f"{recorder.id}.log"
        self.ending = StudyEnding()
        self.received: set[str] = set()
        """The kinds of the notices and failures that the last driver sent."""
        self.started = self.interrupted = self.refused = False
        self.outage: str | None = None
        """The message of the outage that the driver or a worker is waiting out."""

    def run_steps(self, *, may_requeue: bool) -> None:
        """Start drivers, one after another, for as long as another one can make progress."""
        if (given := self.recorder.given_flow_run) and not self.recorder.row().flow_run_id:
            self.recorder.note(flow_run_id=given)  # It must be ended even if no driver starts.
        drivers = 0
        while True:
            self.plan.artifacts = find_artifacts(self.plan.nodes, patient=True)
            self.recorder.update_runs(None, {}, "queued")
            if (self.plan.is_finished and not self.recorder.given_flow_run) or is_full(home()):
                return
            self.ending = ending = StudyEnding()
            status = self._run_driver(None)
            if ending.stopped:
                return
            if "paused" in self.received:
                self.recorder.end_attempts("cancelled", "The study was paused.")
                if self.recorder.job:  # The queue goes on with other studies.
                    ending.stopped, ending.error = "queued", PAUSED
                    return
                continue  # The next driver waits for Resume.
            drivers += 1
            own_ray_stopped = "ray_stopped" in self.received and not os.environ.get("RAY_ADDRESS")
            if own_ray_stopped and drivers < MAX_DRIVERS:
                self.recorder.end_attempts("failed", "Ray stopped.")
                self.send({"note": "Ray stopped, and is started again."})
            elif status or "unavailable" in self.received:
                if "unavailable" not in self.received:
                    ending.error = _cause_of_death(status)
                ending.stopped = "queued" if may_requeue else None
                return
            elif "damaged" not in self.received or drivers == MAX_DRIVERS:
                return

    def finish(self) -> Results:
        """End the study, and do whatever part of that the driver has left undone."""
        ending, reported = self.ending, "reported" in self.received
        if self.started or self.interrupted:
            waited = "unavailable" in self.received
            self.plan.artifacts = find_artifacts(self.plan.nodes, patient=not waited)
        if not self.plan.is_finished and ending.stopped != "cancelled" and is_full(home()):
            # On a full disk, Prefect, MLflow and Ray each fail with a different message.
            ending.error, ending.stopped = str(DiskFullError.at(home())), None
        status, error = ending.final_status(self.plan)
        if error and not self.refused and error != PAUSED:
            ending.error = f"{error} The log is {self.log}."
        row = self.recorder.row()
        tried = reported or (self.interrupted and not row.flow_run_id)
        behind = row.flow_run_id or row.tracked != tracking_digest(self.plan)
        return finish_study(
            self.recorder,
            ending,
            report=status != "queued" and not (reported and status == "finished"),
            track=self._run_driver if behind and not tried and status != "queued" else None,
        )

    def _run_driver(self, ended: Results | None) -> int:
        """Return a driver's exit status. With `ended`, it only updates MLflow and Prefect."""
        self.started, self.received, done = True, set(), threading.Event()
        with start_child(
            "mixlab.flows.driver",
            self.recorder,
            ended,
            environment=service_environment(),
            log=self.log,
            keep=[self.lock],
        ) as driver:
            if not ended:
                threading.Thread(target=self._monitor, args=[driver, done], daemon=True).start()
            try:
                for event in driver.events():
                    self._handle(event)
            except KeyboardInterrupt:
                self.send({"stage": "Stopping"})
                raise
            finally:
                done.set()
        return driver.process.returncode

    def _handle(self, event: Event) -> None:
        if isinstance(event, Plan):
            self.plan.extend_to(event)
            return
        if isinstance(event, Failure):
            self.refused |= event.kind == "refused"
            self.ending.error = event.message
        elif event == Notice("cancelled"):
            self.ending.stopped = "cancelled"
        elif isinstance(event, Notice) and event.flow_run:
            self.recorder.given_flow_run = event.flow_run
        if not isinstance(event, dict):
            self.received.add(event.kind)
            return
        if event.get("error"):
            self.ending.failures[event["key"]] = event["error"]
        if "outage" in event or "key" in event:
            self.outage = event.get("outage")
        self.send(event)

    def _monitor(self, driver: Child, done: threading.Event) -> None:
        """Stop the driver after a cancel, a pause or a shutdown, and note outages in lineage."""
        shown, lineage_is_down = None, False
        while not done.wait(0.5):
            cancelled = self.ending.stopped == "cancelled"
            try:
                cancelled |= self.recorder.is_cancelled()
                if (outage := self.outage) != shown and not done.is_set():
                    self.recorder.note(error=outage)
                    shown = outage
                lineage_is_down = False
            except MixlabError as error:
                if not lineage_is_down and isinstance(error, UnavailableError):
                    self.send({"note": f"{describe(error)} Running steps go on without it."})
                lineage_is_down = True
            if done.is_set():
                return
            if cancelled or self.shutdown.is_set():
                self.ending.stopped = "cancelled" if cancelled else "queued"
            if self.ending.stopped or "paused" in self.received or "unavailable" in self.received:
                driver.stop()
                return


def _cause_of_death(status: int) -> str:
    """Say why a driver died. Ray ends any process that has lost the cluster's head."""
    try:
        require_ray()
    except UnavailableError as error:
        return describe(error)
    return f"The flow's process died with status {status}."


def reconcile(results: Results, plan: Plan | None) -> str | None:
    """Set a study's final state in MLflow and Prefect, after its driver could not.

    The caller holds the study's lock. Without the plan, MLflow's runs are ended but not filled in.
    The result says why MLflow is still out of date, and is None if it is not.
    """
    with transaction(write=False) as session:
        flow_run = session.get_one(StudyRow, results.id).flow_run_id
    # A server that was started for this study has gone, so the next one ends the flow run.
    if flow_run and os.environ.get("PREFECT_API_URL"):
        from mixlab.flows.flow_runs import end_flow_run

        end_flow_run(flow_run, results.status, results.error)
        flow_run = None
    if plan:
        logger = MlflowLogger(plan, results.id, results.revision)
        logger.close(results)
        if logger.failure:
            return logger.failure
    else:
        Tracker(results.name).end_unfinished_runs(
            "cancelled" if results.status == "cancelled" else "failed"
        )
    with transaction() as session:
        row = session.get_one(StudyRow, results.id)
        row.tracked = tracking_digest(plan) if plan else None
        row.flow_run_id = flow_run
    return None
