"""Run one step unless its output is cached. Every command that computes a step comes through here.

A `Runtime` decides where an attempt runs, and an `Observer` is told what happens. Prefect's tasks
use Ray as the runtime, while `mixlab train` and the ad hoc commands use this process.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Protocol

from mixlab.cluster.parallel_map import ParallelMap, map_in_processes
from mixlab.cluster.resources import Resources
from mixlab.errors import MixlabError
from mixlab.planning.plan import Plan
from mixlab.retry import with_retries
from mixlab.steps.attempt import Attempt, Send
from mixlab.steps.step import Node, Step
from mixlab.storage.artifacts import Artifact, ArtifactHandle, ArtifactStore
from mixlab.train.compute import Compute
from mixlab.usercode.scope import CodeScope, active_scope


class Runtime(Protocol):
    """The place where attempts run, and the store that they write to."""

    store: ArtifactStore
    compute: Compute
    parallel_map: ParallelMap
    code: CodeScope
    private: bool
    """Whether no other process can use the store, so that steps need no lock."""

    def admit(self, step: Step) -> Resources:
        """Wait until the step can run, and return the resources that it gets."""

    def run(self, attempt: Attempt) -> None:
        """Run the attempt to its end, and raise any error that it raised."""


class Observer:
    """Receives the events of `run_step`. This base class ignores all of them."""

    def step_started(self, node: Node) -> None:
        """The step is about to wait for its lock."""

    def output_withdrawn(self, node: Node) -> None:
        """The step's stored output was damaged or stale, and has been removed."""

    def attempt_started(self, attempt: Attempt) -> None:
        """The attempt is about to run. An error that is raised here prevents it."""

    def attempt_failed(self, attempt: Attempt, error: Exception) -> None:
        """The attempt failed, and `run_step` is about to raise its error."""

    def scores_arrived(self, key: str, step: int, scores: dict[str, dict[str, float]]) -> None:
        """The training with this key has scored a checkpoint. The scores are by their own key."""

    def step_finished(self, node: Node, artifact: Artifact, *, reused: bool) -> None:
        """The step has its output. If `reused` is set, another attempt made it."""

    def round_planned(self, longer: Plan) -> None:
        """The plan is about to become this one. An error that is raised here prevents that."""

    def round_started(self) -> None:
        """The plan has grown by one round of tuning, or by more if those were cached."""


@dataclass
class InProcessRuntime:
    """Runs attempts in this process, and passes their progress messages to `send`."""

    store: ArtifactStore
    compute: Compute
    send: Send
    resources_of: Callable[[Step], Resources] = lambda step: Resources()
    private: bool = False
    parallel_map: ParallelMap = map_in_processes
    code: CodeScope = field(default_factory=active_scope)

    def admit(self, step: Step) -> Resources:
        return self.resources_of(step)

    def run(self, attempt: Attempt) -> None:
        attempt(self.send)


def input_artifacts(node: Node, artifacts: Mapping[str, Artifact]) -> dict[str, Artifact]:
    """Return the node's inputs by role, given the existing artifacts by key."""
    return {role: artifacts[source.key] for role, source in node.inputs.items()}


def run_step(
    node: Node, inputs: Mapping[str, Artifact], runtime: Runtime, observer: Observer
) -> Artifact:
    """Return the step's output for these inputs, and compute it first if it does not exist."""
    from mixlab.lineage.db.locks import lock, step_lock  # The command line starts without SQL.

    store, compute = runtime.store, runtime.compute
    attempt = Attempt(
        node.step,
        node.key,
        inputs,
        store,
        compute,
        Resources(),
        runtime.parallel_map,
        code=runtime.code,
    )
    observer.step_started(node)
    with nullcontext() if runtime.private else lock(step_lock(node.key)):
        if (artifact := attempt.output()) is None:
            if store.withdraw(node.step.kind, node.key):
                observer.output_withdrawn(node)
            attempt = replace(attempt, resources=runtime.admit(node.step))
            observer.attempt_started(attempt)
            try:
                runtime.run(attempt)
            except Exception as error:
                observer.attempt_failed(attempt, error)
                raise
            if (artifact := attempt.output()) is None:
                raise MixlabError(f"its output did not arrive whole in {store.storage.address()}.")
        observer.step_finished(node, artifact, reused=artifact.attempt != attempt.id)
    return artifact


def start_next_round(plan: Plan, observer: Observer) -> bool:
    """Extend a plan whose steps are all done, if its study has more rounds. Say whether it had."""
    if (longer := with_retries(plan.next_round)()) is None:
        return False
    observer.round_planned(longer)
    plan.extend_to(longer)
    observer.round_started()
    return True


def run_ad_hoc(
    step: Step, key: str, inputs: Mapping[str, ArtifactHandle], runtime: Runtime
) -> ArtifactHandle:
    """Run a step that is in no plan and is not recorded, and return its output."""
    node = Node(step, {}, step.kind, stored_key=key)
    artifacts = {role: handle.artifact for role, handle in inputs.items()}
    return ArtifactHandle(runtime.store, run_step(node, artifacts, runtime, Observer()))
