"""The state of a study while its flow runs, which is passed on to lineage, MLflow and the user."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from mixlab.analysis.results import Results, Status
from mixlab.cluster.child import Failure
from mixlab.cluster.resources import CLUSTER_READY
from mixlab.errors import MixlabError, UnavailableError
from mixlab.lineage.recorder import StudyRecorder
from mixlab.local.recording import LineageObserver, finish_study
from mixlab.planning.outcome import run_outcome
from mixlab.planning.plan import Plan
from mixlab.redaction import describe
from mixlab.report.finalize import StudyEnding
from mixlab.steps.attempt import Attempt
from mixlab.steps.step import Node
from mixlab.storage.artifacts import Artifact
from mixlab.storage.ranges import DamagedError
from mixlab.tracking.mlflow_logger import MlflowLogger, tracking_digest

PAUSED = "It is paused in Prefect. Resume its flow run to go on from the last checkpoints."


class Notice(NamedTuple):
    """An event that tells the launcher how to go on once the driver has ended."""

    kind: Literal["cancelled", "paused", "ray_stopped", "damaged", "reported"]
    """`damaged` means that a step found a damaged input, and `reported` that the report exists."""
    flow_run: str | None = None
    """The flow run that was paused."""


Progress = dict[str, Any]
"""An event for the user: a stage, a note, or the status or progress of a step."""
Event = Progress | Notice | Failure | Plan
"""A plan is the longer one that the driver goes on with, which the launcher must follow."""


class Execution(LineageObserver):
    """The observer of the flow's steps, whose methods are called from many threads."""

    send: Callable[[Event], None]

    def __init__(self, recorder: StudyRecorder, send: Callable[[Event], None]) -> None:
        super().__init__(recorder, send)
        self.mlflow = MlflowLogger(recorder.plan, recorder.id, recorder.revision)
        self.stopping = threading.Event()
        self.paused = False
        self.outage: str | None = None
        """The message of the outage that has stopped the study, if one has."""
        self._updating = threading.Lock()

    def receive(self, message: Progress) -> None:
        """Handle a worker's message. Late progress of a step that has ended is dropped."""
        key = message["key"]
        if "outage" in message:
            self.on_outage(message["note"])
        elif "note" in message:
            self.send({"note": f"{self.plan.by_key[key].label}: {message['note']}"})
        with self._updating:
            if key in self.plan.artifacts or key in self.failures or self.stopping.is_set():
                return
            if "curve" in message:
                for run in self.plan.runs_with(key):
                    if any(phase.node.key == key for phase in run.last.path):
                        self.mlflow.log_curve(run, message["curve"])
            elif "scores" in message:
                with suppress(UnavailableError):  # The scoring steps record them in any case.
                    self.scores_arrived(key, message["step"], message["scores"])
                for run in self.plan.runs_with(key):
                    self.mlflow.log_scores(run, run.metrics(message["scores"]))
            if message.keys() & {"curve", "progress", "parts"}:
                self.send(message)

    def on_wait(self, why: str | None) -> None:
        """Say what the study is waiting for, also in its `error`, which remote users can read."""
        self.send({"note": why or CLUSTER_READY})
        with suppress(UnavailableError):
            self.recorder.note(error=why)

    def on_outage(self, why: str) -> None:
        self.send({"note": why, "outage": why})

    def stop(self, reason: Notice | Failure) -> None:
        """Stop the study, and tell the launcher why. Only the first reason counts."""
        if not self.stopping.is_set():
            self.paused = reason.kind == "paused"
            self.outage = reason.message if reason.kind == "unavailable" else None
            self.send(reason)
            self.stopping.set()

    def attempt_started(self, attempt: Attempt) -> None:
        if self.stopping.is_set():
            raise MixlabError("The study was stopped.")
        super().attempt_started(attempt)

    def attempt_failed(self, attempt: Attempt, error: Exception) -> None:
        if not self.stopping.is_set():  # After a stop, the launcher ends the attempt.
            super().attempt_failed(attempt, error)

    def step_finished(self, node: Node, artifact: Artifact, *, reused: bool) -> None:
        if reused:
            self.mlflow.reused.add(node.key)
        super().step_finished(node, artifact, reused=reused)

    def round_planned(self, longer: Plan) -> None:
        super().round_planned(longer)
        self.mlflow.reused |= longer.artifacts.keys() - self.plan.artifacts.keys()
        self.send(longer)

    def step_failed(self, node: Node, error: BaseException) -> None:
        """Record that a step has failed and will not be retried."""
        self.failures[node.key] = describe(error)
        if isinstance(error, DamagedError):
            self.send(Notice("damaged"))
        self.status_changed(node, "failed")

    def status_changed(self, node: Node, status: Status) -> None:
        with self._updating:
            if not self.stopping.is_set():
                super().status_changed(node, status)
                for run in self.plan.runs_with(node.key):
                    outcome = run_outcome(run, self.plan, self.failures, "running")
                    self.mlflow.log_outcome(run, outcome)

    def finish(self, error: str | None) -> Results:
        """Return the final results. A stop leaves only seconds, so it skips the report."""

        def track(results: Results) -> None:
            if not ending.stopped:
                self.send(Notice("reported"))
            self.send({"stage": "Filling in MLflow"})
            self.mlflow.close(results)
            if self.mlflow.failure:
                self.send({"note": self.mlflow.failure})
            self.recorder.note(tracked=None if self.mlflow.failure else tracking_digest(self.plan))

        self.send({"stage": "Finishing"})
        with self._updating:
            ending = StudyEnding(self.failures, error=error)
            if self.stopping.is_set():
                ending.stopped = "queued" if self.paused else "cancelled"
            return finish_study(
                self.recorder, ending, report=not ending.stopped, track=track, close=False
            )
