"""One execution of a plan: does single steps, and tells the record, MLflow and the user."""

import threading
import uuid
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mixlab.analysis.results import Status
from mixlab.cluster.needs import Needs
from mixlab.errors import MixlabError
from mixlab.files import locked
from mixlab.flows.mirror import Mirror, tracking_digest
from mixlab.steps.attempt import Attempt, digests_of, step_lock
from mixlab.steps.step import Node
from mixlab.store.artifacts import Artifacts
from mixlab.store.database import transaction
from mixlab.store.lineage import begin_attempt, end_attempts, record_artifact
from mixlab.store.tables import AttemptRow
from mixlab.study.outcome import outcome_of
from mixlab.study.record import Record

if TYPE_CHECKING:
    from mixlab.cluster.pool import Pool

Event = dict[str, Any]


class CancelledError(MixlabError):
    """The user asked the study to stop."""


def describe(error: BaseException) -> str:
    if isinstance(error, MixlabError):
        return str(error)
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if 'Traceback' in str(error) else 0]}"


class Execution:
    def __init__(self, record: Record, emit: Callable[[Event], None]) -> None:
        self.record, self.plan, self.emit = record, record.plan, emit
        self.store, self.mirror = Artifacts(), Mirror(record.plan)
        self.store.root.mkdir(exist_ok=True)
        self.failures: dict[str, str] = {}
        self.cancelled = threading.Event()
        self._labels = {node.key: node.label for node in self.plan.nodes}
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, run in enumerate(self.plan.runs):
            for node in (run.train, *run.evals.values()):
                self._positions[node.key].append(position)
        self._settling = threading.Lock()

    def receive(self, message: Event) -> None:
        """Takes what a worker sends. A late message about a step that has ended is dropped."""
        key = message["key"]
        if "note" in message:
            self.emit({"note": f"{self._labels[key]}: {message['note']}"})
        with self._settling:
            if key in self.plan.artifacts or key in self.failures or self.cancelled.is_set():
                return
            if "curve" in message:
                for position in self._positions[key]:
                    self.mirror.curve(self.plan.runs[position], message["curve"])
            elif "progress" in message:
                self.emit(message)

    def perform(self, node: Node, needs: Needs, pool: "Pool") -> None:
        """Makes the step's artifact, unless another process has made it meanwhile."""
        kind, key = node.step.kind, node.key
        inputs = {role: self.plan.artifacts[source.key] for role, source in node.inputs.items()}
        self.changed(node, "running")
        with locked(step_lock(key)):
            if (artifact := self.store.find(kind, key, digests_of(inputs))) is None:
                if self.store.withdraw(kind, key):
                    why = "its stored output is damaged or out of date, so it is made again."
                    self.emit({"note": f"{node.label}: {why}"})
                compute = self.plan.study.compute
                name = uuid.uuid4().hex[:12]
                self._attempt(
                    Attempt(name, node.step, key, inputs, self.store, compute, needs), pool
                )
                artifact = self.store.find(kind, key, digests_of(inputs))
            if artifact is None:
                raise MixlabError(f"its output did not arrive whole in {self.store.root}.")
            with transaction() as session:
                record_artifact(session, key, artifact)
        self.plan.artifacts[key] = artifact
        self.changed(node, "diverged" if artifact.diverged else "finished")

    def _attempt(self, attempt: Attempt, pool: "Pool") -> None:
        if self.cancelled.is_set():
            raise CancelledError
        begin_attempt(attempt.id, attempt.key, self.record.id)
        try:
            pool.check(attempt.needs)
            pool.run(attempt, attempt.needs, attempt.id)
        except Exception as error:
            if self.cancelled.is_set():
                raise CancelledError from None
            with transaction() as session:
                end_attempts(session, AttemptRow.id == attempt.id, "failed", describe(error))
            raise

    def fail(self, node: Node, error: BaseException) -> None:
        self.failures[node.key] = describe(error)
        self.changed(node, "failed")

    def changed(self, node: Node, status: Status) -> None:
        with self._settling:
            if self.cancelled.is_set():
                return
            self.emit({"key": node.key, "status": status, "error": self.failures.get(node.key)})
            if positions := self._positions.get(node.key):
                self.record.settle(positions, self.failures, "running")
                for position in positions:
                    run = self.plan.runs[position]
                    self.mirror.update(run, outcome_of(run, self.plan, self.failures, "running"))

    def close(self) -> None:
        with self._settling:
            self.mirror.close(self.failures, "cancelled" if self.cancelled.is_set() else "failed")
        if self.mirror.failure:
            note = (
                f"MLflow could not be brought up to date ({self.mirror.failure}). "
                "Nothing is lost: run the study again to fill it in."
            )
            self.emit({"note": note})
        self.record.note(tracked=None if self.mirror.failure else tracking_digest(self.plan))
