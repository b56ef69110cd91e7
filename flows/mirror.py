"""Shows a study in MLflow: an arm is a parent run, and each of its seeds a child.

It works on a thread of its own and never fails the study. Whatever MLflow misses is filled in
from the artifacts when the study ends, or failing that the next time that it is run.
"""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from mixlab.analysis.effects import Effect
from mixlab.analysis.estimates import LOSSES, mean_with_interval
from mixlab.analysis.export import plain
from mixlab.analysis.results import Results, RunResult, Status
from mixlab.files import json_digest
from mixlab.model.architecture import Shape
from mixlab.redaction import describe
from mixlab.steps.step import Node
from mixlab.store.tracking import DataSet, Tracked, Tracker, tracking_identity
from mixlab.study.conclusion import stored_curve
from mixlab.study.graph import Run
from mixlab.study.outcome import Outcome, outcome_of
from mixlab.study.plan import DATA_KINDS, Plan
from mixlab.train.curve import Row, with_names

MAX_POINTS = 1000
REST_SECONDS = 10
NOTE = "mlflow.note.content"
DENSE = ("tokens", "loss", "grad_norm")


def tracking_digest(plan: Plan) -> str:
    """Changes when MLflow has anything to learn about the plan, or is another MLflow."""
    made = sorted(artifact.attempt for artifact in plan.artifacts.values())
    return json_digest([tracking_identity(), made])


def _flat(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        yield path, ",".join(item["kind"] for item in value) or "none"
        for item in value:
            yield from (
                pair for pair in _flat(item, f"{path}.{item['kind']}") if pair[1] != item["kind"]
            )
    else:
        yield path.removesuffix(".kind"), value if isinstance(value, str) else json.dumps(value)


def _params(run: Run) -> dict[str, str]:
    """Every setting by its path. Whatever any arm varies is there in each, as one short value."""
    settings = run.arm.settings
    described = settings.model_dump(mode="json", exclude_none=True)
    described["model"] |= {name: getattr(run.last.step.model, name) for name in Shape._fields}
    described["evals"] = {entry.pop("name"): entry for entry in described["evals"]}
    if settings.mixture:
        shares = settings.mixture.fractions()
        described["mixture"]["shares"] = {n: float(shares.get(n, 0)) for n in settings.sources}
    return run.arm.labels | dict(_flat(described | {"tokens": run.tokens}))


def _data_sets(run: Run) -> list[DataSet]:
    return [
        DataSet(name, node.key, run.arm.settings.sources[name].path, run.tokens[name] > 0)
        for name, node in run.documents.items()
    ]


class Mirror:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.failure: str | None = None
        self.reused = set(plan.artifacts)
        self.links: dict[str, str] = {}
        """To MLflow's pages, by title, once it is closed."""
        self._flow: dict[str, str] = {}
        self._retry_at = 0.0
        self._arms: dict[str, list[Run]] = {}
        for run in plan.runs:
            self._arms.setdefault(run.arm.name, []).append(run)
        self._thread = ThreadPoolExecutor(1)
        self._later(lambda: self._tracker)

    @cached_property
    def _tracker(self) -> Tracker:
        return Tracker(self.plan.study.name)

    def _later(self, action: Callable[[], object], *, last: bool = False) -> None:
        """After a failure it rests, and then asks MLflow afresh what it has."""

        def attempt() -> None:
            try:
                if last or time.monotonic() >= self._retry_at:
                    action()
                    self.failure = None
            except Exception as error:
                logging.getLogger(__name__).warning("MLflow failed: %s", describe(error))
                self.failure, self._retry_at = type(error).__name__, time.monotonic() + REST_SECONDS
                vars(self).pop("_tracker", None)

        self._thread.submit(attempt)

    def belongs_to(self, flow_run: str, url: str | None) -> None:
        self._flow = {"prefect.flow_run_id": flow_run}
        if url:
            self._flow |= {"prefect.flow_run_url": url, NOTE: f"[Prefect flow run]({url})"}

    def _parent(self, arm: str) -> Tracked:
        run = self._arms[arm][0]
        params, keys = _params(run), [node.key for node in run.documents.values()]
        tags = {"mixlab.kind": "arm", "mixlab.arm": arm}
        identity = json_digest([arm, params, sorted(keys)])
        return self._tracker.open(identity, arm, params, tags, _data_sets(run))

    def _child(self, run: Run, result: str | None) -> Tracked:
        parent = self._parent(run.arm.name)
        identity = json_digest([run.id, parent.id])
        self._tracker.drop_if_stale(identity, result)
        tags = {
            "mlflow.parentRunId": parent.id,
            "mixlab.kind": "run",
            "mixlab.arm": run.arm.name,
            "mixlab.run_id": run.id,
        }
        params = _params(run) | {"seed": str(run.seed)}
        return self._tracker.open(identity, run.name, params, tags, _data_sets(run))

    def _tags(self, node: Node) -> dict[str, str]:
        return self._flow | ({"reused": "true"} if node.key in self.reused else {})

    def _log_curve(self, run: Run, child: Tracked, rows: Sequence[Row]) -> None:
        stride, kept = math.ceil(run.last.step.end / MAX_POINTS), []
        for row in rows:
            to_go = run.last.step.end - 1 - row["step"]
            if row["spike"] or to_go % (10 * stride) == 0:
                kept.append(row)
            elif to_go % stride == 0:  # MLflow takes only a few thousand values a second
                kept.append({name: row[name] for name in row if name.split("/")[0] in DENSE})
        self._tracker.log_curve(child, with_names(kept, run.last.sources))

    def curve(self, run: Run, rows: Sequence[Row]) -> None:
        """Takes only steps that a checkpoint has fixed, which a resumed run will not repeat."""
        self._later(lambda: self._log_curve(run, self._child(run, None), rows))

    def update(self, run: Run, outcome: Outcome) -> None:
        self._later(lambda: self._show_run(run, outcome))

    def _show_run(self, run: Run, outcome: Outcome) -> None:
        child, tags = self._child(run, outcome.digest), self._tags(run.train)
        if outcome.status == "running":
            self._tracker.set_status(self._parent(run.arm.name), "running", None, self._flow)
        elif child.result is None:
            if trained := self.plan.furthest(run):
                self._log_curve(run, child, stored_curve(trained))
            self._tracker.log_scores(child, outcome.metrics)
        note = "\n\n".join(filter(None, [plain(outcome.error or ""), tags.get(NOTE)]))
        self._tracker.set_status(child, outcome.status, outcome.digest, tags | {NOTE: note})

    def _show_data(self, node: Node) -> None:
        artifact = self.plan.artifacts[node.key]
        self._tracker.drop_if_stale(node.key, artifact.digest)
        params = dict(_flat(node.step.model_dump(mode="json")))
        tags = {"mixlab.kind": node.step.kind, "mixlab.key": node.key}
        tracked = self._tracker.open(node.key, node.label, params, tags)
        if tracked.result is None:
            counts = {name: n for name, n in artifact.facts.items() if isinstance(n, int)}
            self._tracker.log_scores(tracked, counts)
        self._tracker.set_status(tracked, "finished", artifact.digest, self._tags(node))

    def _show_arm(self, arm: str, outcomes: list[Outcome], effects: list[Effect]) -> None:
        """MLflow shows numbers without their verdicts, so it gets none from surviving seeds."""
        values: dict[str, list[float]] = {}
        whole = all(outcome.status == "finished" for outcome in outcomes)
        for outcome in outcomes if whole else ():
            for metric, value in outcome.metrics.items():
                values.setdefault(metric, []).append(value)
        scores: dict[str, float | None] = {}
        for metric, measured in values.items():
            names = (metric, f"{metric}/low", f"{metric}/high")
            scores |= dict(zip(names, mean_with_interval(measured), strict=True))
        for effect in (each for each in effects if each.withheld_because not in LOSSES):
            scores[name := f"{effect.metric}/effect"] = effect.difference
            if not effect.withheld_because:
                scores |= {f"{name}_low": effect.low, f"{name}_high": effect.high}
        parent = self._parent(arm)
        self._tracker.log_scores(
            parent, {k: v for k, v in scores.items() if v is not None}, only=True
        )
        unfinished = (outcome.status for outcome in outcomes if outcome.digest is None)
        self._tracker.set_status(parent, next(unfinished, "finished"), None, self._flow)

    def _show_report(self, results: Results, report: Path) -> str:
        """MLflow serves the page to people who have no token for the API."""
        tags = {"mixlab.kind": "report", "mixlab.study_id": results.id}
        tracked = self._tracker.open(results.id, f"report, revision {results.revision}", {}, tags)
        if tracked.result != report.name:
            self._tracker.client.log_text(tracked.id, report.read_text("utf-8"), "report.html")
        self._tracker.set_status(tracked, "finished", report.name, self._flow)
        return tracked.id

    def close(self, results: Results) -> None:
        """Brings everything up to date, and waits for that."""
        self._later(lambda: self._show_all(results), last=True)
        self._thread.shutdown()

    def _show_all(self, results: Results) -> None:
        ending: Status = "cancelled" if results.status in ("cancelled", "queued") else "failed"
        told, compared = {run.name: run for run in results.runs}, []
        effects: dict[str, list[Effect]] = {arm: [] for arm in self._arms}
        for effect in results.effects:
            effects[effect.arm].append(effect)
        for arm, runs in self._arms.items():
            outcomes = [_outcome(run, self.plan, told[run.name], ending) for run in runs]
            # A run that was cancelled before it began stays out.
            shown = [(r, o) for r, o in zip(runs, outcomes, strict=True) if o.digest or o.error]
            for run, outcome in shown:
                self._show_run(run, outcome)
            if shown:
                self._show_arm(arm, outcomes, effects[arm])
                compared.append(self._parent(arm).id)
        for node in self.plan.nodes:
            if node.step.kind in DATA_KINDS and node.key in self.plan.artifacts:
                self._show_data(node)
        wanted = results.report and results.status != "cancelled"
        report = self._show_report(results, Path(results.report or "")) if wanted else None
        self._tracker.end_the_rest(ending)
        self.links = self._tracker.links(compared, report)


def _outcome(run: Run, plan: Plan, told: RunResult, otherwise: Status) -> Outcome:
    """The artifacts say what was made, and the results why the rest was not."""
    outcome = outcome_of(run, plan, {}, "failed" if told.error else otherwise)
    return outcome if outcome.digest else outcome._replace(error=told.error)
