"""Work out a run's status and metrics from the outputs that its steps have stored so far."""

from collections.abc import Mapping
from typing import NamedTuple

from mixlab.analysis.results import Status
from mixlab.files import json_digest
from mixlab.planning.graph import Run
from mixlab.planning.plan import Plan
from mixlab.steps.step import Node


class RunOutcome(NamedTuple):
    """A run's status and metrics so far."""

    status: Status
    error: str | None
    metrics: dict[str, float]
    digest: str | None
    """A digest of the run's outputs, once they are complete."""


def run_outcome(run: Run, plan: Plan, failures: Mapping[str, str], otherwise: Status) -> RunOutcome:
    """Judge a run by the artifacts that exist. An unfinished run gets the status `otherwise`.

    `failures` holds the error of each failed step, by key.
    """
    nodes = run.nodes
    made = {node.key: plan.artifacts[node.key] for node in nodes if node.key in plan.artifacts}
    metrics = run.metrics({key: artifact.scores for key, artifact in made.items()})
    if plan.complete(run):
        diverged = next(filter(None, map(plan.diverged, nodes)), None)
        digest = json_digest([artifact.digest for artifact in made.values()])
        if diverged:
            return RunOutcome("diverged", diverged, {}, digest)
        return RunOutcome("finished", None, metrics, digest)
    error = next(filter(None, (_failure(node, failures) for node in nodes)), None)
    return RunOutcome("failed" if error else otherwise, error, metrics, None)


def _failure(node: Node, failures: Mapping[str, str]) -> str | None:
    """Return the error of this step, or of the first step upstream of it that failed."""
    if node.key in failures:
        return f"{node.label}: {failures[node.key]}"
    return next(filter(None, (_failure(source, failures) for source in node.inputs.values())), None)
