"""Shows a study in MLflow: an arm is a parent run, and each of its seeds a child.

It works on a thread of its own and never fails the study. Whatever MLflow misses is filled in
from the artifacts the next time that the study is run.
"""

import json
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from mixlab.analysis.results import Status
from mixlab.files import json_digest
from mixlab.steps.step import Node
from mixlab.store.tracking import Tracked, Tracker, tracking_identity
from mixlab.study.graph import Run
from mixlab.study.outcome import Outcome, outcome_of
from mixlab.study.plan import DATA_KINDS, Plan
from mixlab.train.curve import Row, read_curve, with_names

MAX_POINTS = 1000
DENSE = ("tokens", "loss", "grad_norm")


def tracking_digest(plan: Plan) -> str:
    """Changes when MLflow has anything to learn about the plan, or is another MLflow."""
    made = sorted(artifact.attempt for artifact in plan.artifacts.values())
    return json_digest([tracking_identity(), made])


def _flat(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(item, f"{path}.{key}" if path else key)
    else:
        yield path.removesuffix(".kind"), value if isinstance(value, str) else json.dumps(value)


def _params(run: Run) -> dict[str, str]:
    settings = run.arm.settings
    described = settings.model_dump(mode="json", exclude_none=True)
    described["model"] |= settings.model.shape._asdict()
    described["evals"] = {entry.pop("name"): entry for entry in described["evals"]}
    shares = settings.mixture.fractions()
    described["mixture"]["shares"] = {n: float(shares.get(n, 0)) for n in settings.sources}
    return dict(_flat(described | {"tokens": run.tokens}))


class Mirror:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.failure: str | None = None
        self._reused = set(plan.artifacts)
        self._arms: dict[str, list[Run]] = {}
        for run in plan.runs:
            self._arms.setdefault(run.arm.name, []).append(run)
        self._thread = ThreadPoolExecutor(1)
        self._later(lambda: self._tracker)

    @cached_property
    def _tracker(self) -> Tracker:
        return Tracker(self.plan.study.name)

    def _later(self, action: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                if self.failure is None:
                    action()
            except Exception as error:
                logging.getLogger(__name__).exception("MLflow failed")
                self.failure = type(error).__name__  # its text may hold a password

        self._thread.submit(attempt)

    def _parent(self, arm: str) -> Tracked:
        run = self._arms[arm][0]
        params, keys = _params(run), [node.key for node in run.documents.values()]
        tags = {"mixlab.kind": "arm", "mixlab.arm": arm}
        return self._tracker.open(json_digest([arm, params, sorted(keys)]), arm, params, tags)

    def _child(self, run: Run, result: str | None) -> Tracked:
        parent = self._parent(run.arm.name)
        identity = json_digest([run.id, parent.id])
        self._tracker.drop_if_stale(identity, result)
        tags = {
            "mlflow.parentRunId": parent.id,
            "mixlab.kind": "run",
            "mixlab.arm": run.arm.name,
            "mixlab.run_id": run.id,
        } | self._reuse(run.train)
        return self._tracker.open(identity, run.name, _params(run) | {"seed": str(run.seed)}, tags)

    def _reuse(self, node: Node) -> dict[str, str]:
        return {"reused": "true"} if node.key in self._reused else {}

    def _log_curve(self, run: Run, child: Tracked, rows: Sequence[Row]) -> None:
        stride, kept = math.ceil(run.training.steps / MAX_POINTS), []
        for row in rows:
            to_go = run.training.steps - 1 - row["step"]
            if row["spike"] or to_go % (10 * stride) == 0:
                kept.append(row)
            elif to_go % stride == 0:  # MLflow takes only a few thousand values a second
                kept.append({name: row[name] for name in row if name.split("/")[0] in DENSE})
        self._tracker.log_curve(child, with_names(kept, run.trained_on))

    def curve(self, run: Run, rows: Sequence[Row]) -> None:
        """Takes only steps that a checkpoint has fixed, which a resumed run will not repeat."""
        self._later(lambda: self._log_curve(run, self._child(run, None), rows))

    def update(self, run: Run, outcome: Outcome) -> None:
        self._later(lambda: self._show_run(run, outcome))

    def _show_run(self, run: Run, outcome: Outcome) -> None:
        child = self._child(run, outcome.digest)
        if outcome.status == "running":
            self._tracker.set_status(self._parent(run.arm.name), "running")
        elif child.result is None:
            if trained := self.plan.artifacts.get(run.train.key):
                self._log_curve(run, child, read_curve(trained.folder))
            self._tracker.log_scores(child, outcome.metrics)
        note = {"mlflow.note.content": outcome.error} if outcome.error else {}
        self._tracker.set_status(child, outcome.status, outcome.digest, **note)

    def _show_data(self, node: Node) -> None:
        artifact = self.plan.artifacts[node.key]
        self._tracker.drop_if_stale(node.key, artifact.digest)
        params = dict(_flat(node.step.model_dump(mode="json")))
        tags = {"mixlab.kind": node.step.kind, "mixlab.key": node.key} | self._reuse(node)
        tracked = self._tracker.open(node.key, node.label, params, tags)
        if tracked.result is None:
            counts = {name: n for name, n in artifact.facts.items() if isinstance(n, int)}
            self._tracker.log_scores(tracked, counts)
        self._tracker.set_status(tracked, "finished", artifact.digest)

    def _show_arm(self, arm: str, outcomes: list[Outcome]) -> None:
        parent = self._parent(arm)
        values: dict[str, list[float]] = {}
        for outcome in outcomes:
            for metric, value in outcome.metrics.items():
                values.setdefault(metric, []).append(value)
        self._tracker.log_scores(parent, {m: statistics.fmean(v) for m, v in values.items()})
        unfinished = (outcome.status for outcome in outcomes if outcome.digest is None)
        self._tracker.set_status(parent, next(unfinished, "finished"))

    def close(self, failures: Mapping[str, str], otherwise: Status) -> None:
        """Brings everything up to date, and waits for that."""
        self._later(lambda: self._show_all(failures, otherwise))
        self._thread.shutdown()

    def _show_all(self, failures: Mapping[str, str], otherwise: Status) -> None:
        for arm, runs in self._arms.items():
            outcomes = [outcome_of(run, self.plan, failures, otherwise) for run in runs]
            # A run that was cancelled before it began stays out.
            shown = [(r, o) for r, o in zip(runs, outcomes, strict=True) if o.digest or o.error]
            for run, outcome in shown:
                self._show_run(run, outcome)
            if shown:
                self._show_arm(arm, outcomes)
        for tracked in self._tracker.runs.values():  # also what a killed process left behind
            if tracked.status in (None, "running"):
                self._tracker.set_status(tracked, otherwise)
        for node in self.plan.nodes:
            if node.step.kind in DATA_KINDS and node.key in self.plan.artifacts:
                self._show_data(node)
