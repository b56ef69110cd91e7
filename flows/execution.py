"""One execution of a plan: does single steps, and tells the record, MLflow and the user."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mixlab.analysis.results import Results, Status
from mixlab.cluster.parallel_map import map_on_ray
from mixlab.cluster.placement import CLUSTER_READY
from mixlab.cluster.resources import Capacity, Resources
from mixlab.errors import MixlabError, UnavailableError
from mixlab.lineage.attempts import begin_attempt, fail_attempt, finish_attempt
from mixlab.lineage.db.locks import lock, step_lock
from mixlab.lineage.recorder import StudyRecorder
from mixlab.planning.outcome import run_outcome
from mixlab.redaction import describe
from mixlab.report.finalize import StudyEnding, finalize_study, write_report
from mixlab.steps.attempt import Attempt
from mixlab.steps.step import Node
from mixlab.storage.artifacts import ArtifactStore
from mixlab.storage.storage import DamagedError
from mixlab.tracking.mlflow_logger import MlflowLogger, tracking_digest

if TYPE_CHECKING:
    from mixlab.cluster.pool import WorkerPool

Event = dict[str, Any]

PAUSED = "It is paused in Prefect. Resume its flow run to go on from the last checkpoints."
RAY_STOPPED = (
    "Ray stopped, as it does when its machine runs out of memory. "
    "Run the study again to resume from the last checkpoints."
)


class StoppedError(MixlabError):
    """The study was cancelled or paused, or whoever started it has gone."""


class Execution:
    def __init__(self, record: StudyRecorder, emit: Callable[[Event], None]) -> None:
        self.record, self.plan, self.emit = record, record.plan, emit
        self.store, self.mirror = (
            ArtifactStore(patient=True),
            MlflowLogger(record.plan, record.id, record.revision),
        )
        self.failures: dict[str, str] = {}
        self.stopping = threading.Event()
        self.paused = False
        self.outage: str | None = None
        """The service whose loss has stopped the study."""
        self.has_ray_stopped: Callable[[BaseException | None], bool] = lambda error: False
        self._labels = {node.key: node.label for node in self.plan.nodes}
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, run in enumerate(self.plan.runs):
            for node in dict.fromkeys(run.nodes):
                self._positions[node.key].append(position)
        self._settling = threading.Lock()

    def receive(self, message: Event) -> None:
        """Takes what a worker sends. A late message about a step that has ended is dropped."""
        key = message["key"]
        if "outage" in message:
            self.on_outage(message["note"])
        elif "note" in message:
            self.emit({"note": f"{self._labels[key]}: {message['note']}"})
        with self._settling:
            if key in self.plan.artifacts or key in self.failures or self.stopping.is_set():
                return
            if "curve" in message:
                for run in (self.plan.runs[position] for position in self._positions[key]):
                    if any(phase.node.key == key for phase in run.last.path):
                        self.mirror.log_curve(run, message["curve"])
            elif "progress" in message or "parts" in message:
                self.emit(message)

    def on_wait(self, why: str | None) -> None:
        """The running study's `error` says what it waits for, to those who watch from elsewhere."""
        self.emit({"note": why or CLUSTER_READY})
        with suppress(UnavailableError):
            self.record.note(error=why)

    def on_outage(self, why: str) -> None:
        self.emit({"note": why, "outage": why})

    def stop(self, event: Event) -> None:
        """The event tells the launcher why. The first reason stands."""
        if not self.stopping.is_set():
            self.paused, self.outage = "paused" in event, event.get("unavailable")
            self.emit(event)
            self.stopping.set()

    def check_ray(self, error: BaseException | None = None) -> None:
        if self.has_ray_stopped(error):
            self.stop({"unavailable": RAY_STOPPED, "ray_stopped": True})

    def needs(self, node: Node, capacity: Capacity) -> Resources:
        needs = node.step.resources(self.plan.study.compute, capacity)
        # Machines that share a folder of artifacts share the sources too.
        return needs if self.store.storage.remote else needs._replace(local_files=False)

    def perform(self, node: Node, pool: "WorkerPool") -> None:
        """Makes the step's artifact, unless another process has made it meanwhile."""
        inputs = {role: self.plan.artifacts[source.key] for role, source in node.inputs.items()}
        compute, needs = self.plan.study.compute, self.needs(node, pool.capacity)
        attempt = Attempt(node.step, node.key, inputs, self.store, compute, needs, map_on_ray)
        self.changed(node, "running")
        with lock(step_lock(node.key)):
            artifact = attempt.ensure(
                lambda _: self._attempt(node, attempt, pool),
                lambda note: self.receive({"key": node.key, "note": note}),
            )
            finish_attempt(node.key, artifact)
        if artifact.attempt != attempt.id:
            self.mirror.reused.add(node.key)
        self.plan.artifacts[node.key] = artifact
        self.changed(node, "diverged" if artifact.diverged else "finished")

    def _attempt(self, node: Node, attempt: Attempt, pool: "WorkerPool") -> None:
        """The threads are worked out anew, once the nodes that will run the step are there."""
        placement = pool.admission.admit(lambda capacity: self.needs(node, capacity))
        attempt = replace(attempt, resources=placement.resources)
        if self.stopping.is_set():
            raise StoppedError("The study was stopped.")
        begin_attempt(attempt.id, attempt.key, self.record.id)
        try:
            pool.run(attempt, attempt.resources, attempt.id)
        except Exception as error:
            self.check_ray(error)
            if self.stopping.is_set():
                raise StoppedError("The study was stopped.") from None
            fail_attempt(attempt.id, describe(error))
            raise

    def fail(self, node: Node, error: BaseException) -> None:
        self.failures[node.key] = describe(error)
        if isinstance(error, DamagedError):
            self.emit({"damaged": node.key})
        self.changed(node, "failed")

    def changed(self, node: Node, status: Status) -> None:
        with self._settling:
            if self.stopping.is_set():
                return
            self.emit({"key": node.key, "status": status, "error": self.failures.get(node.key)})
            if positions := self._positions.get(node.key):
                self.record.update_runs(positions, self.failures, "running")
                for position in positions:
                    run = self.plan.runs[position]
                    self.mirror.log_outcome(
                        run, run_outcome(run, self.plan, self.failures, "running")
                    )

    def close(self, error: str | None) -> Results:
        """After a stop there are only seconds, so the report is left to the launcher."""
        self.emit({"stage": "Finishing"})
        with self._settling:
            stopped = self.stopping.is_set()
            ending = StudyEnding(self.failures, error=error)
            if stopped:
                ending.stopped = "queued" if self.paused else "cancelled"
            results = finalize_study(self.record, ending)
            if not stopped:
                results = write_report(self.record, results)
                self.emit({"reported": True})
            self.emit({"stage": "Filling in MLflow"})
            self.mirror.close(results)
        if self.mirror.failure:
            self.emit({"note": self.mirror.failure})
        self.record.note(tracked=None if self.mirror.failure else tracking_digest(self.plan))
        return results
