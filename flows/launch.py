"""Runs a planned study from the caller's process, which stays light and stays in charge."""

import json
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from mixlab.analysis.results import Results
from mixlab.cluster.guard import guarded, scratch_folder
from mixlab.environment import home, service_environment
from mixlab.errors import InputError, MixlabError
from mixlab.flows.execution import Event
from mixlab.flows.mirror import tracking_digest
from mixlab.patience import patiently
from mixlab.store.locks import COLLECTING, holding, study_lock
from mixlab.store.tables import JobRow
from mixlab.study.conclusion import Ending, conclude, with_report
from mixlab.study.plan import Plan, find_artifacts
from mixlab.study.record import Record
from mixlab.study.results import read_results

MAX_TRIES = 5
"""How often a job from the queue is started, if its processes keep dying or losing a service."""


class Interrupted(KeyboardInterrupt):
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
    with holding(study_lock(name), lambda: watch(waiting), patient=False) as lock:
        with holding(COLLECTING):
            record = Record(plan, job)
        launch = _Launch(record, lock, watch, leaving or threading.Event())
        try:
            launch.do_steps(retried=bool(job and job.tries < MAX_TRIES))
        except KeyboardInterrupt:
            launch.interrupted, launch.ending.stopped = True, "cancelled"
        results = launch.wind_up()
    if launch.refused:
        raise InputError(launch.ending.error)
    if launch.interrupted:
        raise Interrupted(results)
    return results


class _Launch:
    def __init__(
        self, record: Record, lock: int, watch: Callable[[Event], None], leaving: threading.Event
    ) -> None:
        self.record, self.plan = record, record.plan
        self.lock, self.watch, self.leaving = lock, watch, leaving
        self.log = home() / "logs" / f"{record.id}.log"
        self.ending = Ending()
        self.heard: set[str] = set()
        """The kinds of event that the last driver sent."""
        self.interrupted = self.refused = False

    def do_steps(self, *, retried: bool) -> None:
        for _ in range(3):  # an input that proves damaged when it is fetched is made again
            self.plan.artifacts = find_artifacts(self.plan.nodes, patient=True)
            self.record.settle(None, {}, "queued")
            if not self.plan.pending and not self.record.given_flow_run:
                return
            self.ending = Ending()
            status = self._drive(None)
            if (status or "unavailable" in self.heard) and not self.ending.stopped:
                if status:
                    self.ending.error = f"The flow's process died with status {status}."
                self.ending.stopped = "queued" if retried else None
            if "damaged" not in self.heard or self.ending.stopped:
                return

    def wind_up(self) -> Results:
        """The study is closed last, so whoever sees it ended finds its report and MLflow done."""
        record, ending = self.record, self.ending
        if self.heard or self.interrupted:
            self.plan.artifacts = find_artifacts(self.plan.nodes, patient=True)
        status, error = ending.standing(self.plan)
        if error and not self.refused:
            ending.error = error = f"{error} The log is {self.log}."
        results = conclude(record, ending)
        if status != "queued" and ("reported" not in self.heard or status != "finished"):
            results = with_report(record, results)
        row = record.row()
        tried = "reported" in self.heard or (self.interrupted and not row.flow_run_id)
        behind = row.flow_run_id or row.tracked != tracking_digest(self.plan)
        if behind and not tried and status != "queued":
            self._drive(results)
        record.close(status, error)
        return patiently(read_results)(record.id, by_id=True)

    def _drive(self, ended: Results | None) -> int:
        """Returns the driver's exit status. With `ended`, it only puts MLflow and Prefect right."""
        scratch, self.heard = scratch_folder(), {"started"}
        self.log.parent.mkdir(exist_ok=True)
        (scratch / "task.pickle").write_bytes(pickle.dumps((self.record, ended)))
        command = [sys.executable, "-P", "-m", "mixlab.flows.driver", str(scratch)]
        environment, done = service_environment(), threading.Event()
        with (
            self.log.open("ab") as log,
            guarded(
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
        self.heard |= event.keys()
        if event.get("error"):
            self.ending.failures[event["key"]] = event["error"]
        elif "refused" in event:
            self.refused, self.ending.error = True, event["refused"]
        elif cause := event.get("crashed") or event.get("unavailable"):
            self.ending.error = cause
        elif "cancelled" in event:
            self.ending.stopped = "cancelled"
        self.watch(event)

    def _mind(self, driver: IO[bytes], done: threading.Event) -> None:
        while not done.wait(0.5):
            cancelled = self.ending.stopped == "cancelled"
            with suppress(MixlabError):
                cancelled |= self.record.is_cancelled()
            if cancelled or self.leaving.is_set():
                self.ending.stopped = "cancelled" if cancelled else "queued"
                driver.close()
                return
