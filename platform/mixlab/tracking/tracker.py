"""Write runs, metrics and tags to one MLflow experiment. A repeated call logs nothing twice."""

import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

from mixlab.environment import database_id, home
from mixlab.files import json_digest
from mixlab.redaction import without_credentials
from mixlab.tracking.mlflow_client import DATABASES, open_client

_STATUSES = {
    "finished": "FINISHED",
    "cancelled": "KILLED",
    "failed": "FAILED",
    "diverged": "FAILED",
}
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}
_BATCH = 1000
_PAGE = 200


def tracking_identity() -> str | None:
    """Return a password-free id of the MLflow in use, or None if the local one does not exist."""
    address = os.environ.get("MLFLOW_TRACKING_URI")
    return json_digest(without_credentials(address)) if address else database_id(home() / "mlflow")


class DatasetRef(NamedTuple):
    name: str
    key: str
    address: str
    trained_on: bool


@dataclass
class TrackedRun:
    """What the tracker knows about one MLflow run."""

    id: str
    started: int
    """The start time in milliseconds. MLflow lists the latest run first."""
    tags: dict[str, str]
    result: str | None = None
    """The digest of the run's outputs, once all of them have been logged."""
    status: str | None = None
    steps: set[int] | None = field(default_factory=set)
    """The steps of the curve that MLflow already has, or None until they are fetched."""


class Tracker:
    """Writes to one experiment, and finds its runs again by an identity that the caller chooses."""

    def __init__(self, name: str) -> None:
        self.client = open_client()
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            in_database = (os.environ.get("MLFLOW_TRACKING_URI") or "sqlite").startswith(DATABASES)
            location = (home() / "mlflow" / "artifacts").as_uri() if in_database else None
            self.experiment = self.client.create_experiment(name, location, _TRAINING_VIEW)
        else:
            self.experiment = experiment.experiment_id
            if experiment.lifecycle_stage != "active":
                self.client.restore_experiment(self.experiment)
        self.runs: dict[str, TrackedRun] = {}
        search = partial(self.client.search_runs, [self.experiment], max_results=_PAGE)
        pages = [search()]
        while pages[-1].token:
            pages.append(search(page_token=pages[-1].token))
        for run in chain(*pages):
            tags, run_id = run.data.tags, run.info.run_id
            if "mixlab.identity" in tags:
                status = None if run.info.status == "RUNNING" else tags.get("mixlab.status")
                result = tags.get("mixlab.result") or None
                self.runs[tags["mixlab.identity"]] = TrackedRun(
                    run_id, run.info.start_time, tags, result, status, steps=None
                )
            elif "mixlab.kind" in tags:  # Its creation was interrupted.
                self.client.delete_run(run_id)

    def open(
        self,
        identity: str,
        name: str,
        params: Mapping[str, str],
        tags: Mapping[str, str],
        data: Sequence[DatasetRef] = (),
        started: int | None = None,
    ) -> TrackedRun:
        """Return the run with this identity, and create it first if it does not exist."""
        from mlflow.entities import Dataset, DatasetInput, InputTag, Param

        if identity not in self.runs:
            info = self.client.create_run(self.experiment, started, dict(tags), name).info
            inputs = [
                DatasetInput(
                    Dataset(each.name, each.key, "mixlab", json.dumps({"uri": each.address})),
                    [InputTag("mlflow.data.context", "training" if each.trained_on else "eval")],
                )
                for each in data
            ]
            if inputs:
                self.client.log_inputs(info.run_id, inputs)
            self.client.log_batch(info.run_id, params=[Param(*pair) for pair in params.items()])
            # A batch may take several requests. The identity comes last, and marks a complete run.
            self.client.set_tag(info.run_id, "mixlab.identity", identity)
            self.runs[identity] = TrackedRun(info.run_id, info.start_time, dict(tags))
        return self.runs[identity]

    def drop_if_stale(self, identity: str, result: str | None) -> None:
        """Delete the run if it shows other outputs than `result`, which have been recomputed."""
        if (run := self.runs.get(identity)) and run.result not in (None, result):
            self.client.delete_run(self.runs.pop(identity).id)

    def log_curve(self, run: TrackedRun, rows: Sequence[Mapping[str, float]]) -> None:
        """Log the new rows. MLflow's step is `tokens`, so curves of any batch size line up."""
        if run.steps is None:
            run.steps = {point.step for point in self.client.get_metric_history(run.id, "loss")}
        rows = [row for row in rows if int(row["tokens"]) not in run.steps]
        per_batch = max(1, _BATCH // max(map(len, rows), default=1))
        for start in range(0, len(rows), per_batch):
            part = rows[start : start + per_batch]
            points = [(name, row[name], int(row["tokens"])) for row in part for name in row]
            self._log(run, [point for point in points if point[0] != "tokens"])
            run.steps.update(int(row["tokens"]) for row in part)

    def log_scores(
        self, run: TrackedRun, scores: Mapping[str, float], *, only: bool = False
    ) -> None:
        """Log each changed score at its next step. With `only`, all other metrics become NaN."""
        known = self.client.get_run(run.id).data.metrics
        gone = {name: math.nan for name, value in known.items() if only and not math.isnan(value)}
        points = []
        for name, value in {**gone, **scores}.items():
            if known.get(name) != value:
                history = self.client.get_metric_history(run.id, name) if name in known else []
                points.append((name, value, len(history)))
        self._log(run, points)

    def _log(self, run: TrackedRun, points: Sequence[tuple[str, float, int]]) -> None:
        from mlflow.entities import Metric

        moment = int(time.time() * 1000)
        metrics = [Metric(name, value, moment, step) for name, value, step in points]
        if metrics:
            self.client.log_batch(run.id, metrics=metrics)

    def set_status(
        self, run: TrackedRun, status: str, result: str | None, tags: Mapping[str, str]
    ) -> None:
        from mlflow.entities import RunTag

        if (run.status, run.result) == (status, result):
            return
        if status in _STATUSES:
            self.client.set_terminated(run.id, _STATUSES[status])
        else:
            self.client.update_run(run.id, status="RUNNING")
        tags = {**tags, "mixlab.status": status, "mixlab.result": result or ""}
        self.client.log_batch(run.id, tags=[RunTag(key, value) for key, value in tags.items()])
        run.status, run.result, run.tags = status, result, run.tags | tags

    def end_unfinished_runs(self, status: str) -> None:
        """End every run that is still running, whichever process started it."""
        for run in self.runs.values():
            if run.status in (None, "running"):
                self.set_status(run, status, run.result, {})
