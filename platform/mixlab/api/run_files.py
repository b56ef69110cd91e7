"""Finds the stored files that the API gives out: a run's model, curves and per-item scores.

A request never names a path. It names a run or an artifact, and lineage says which files that has.
The sources' text and tokens are not among them, and nothing here imports a researcher's code.
"""

from typing import Any
from urllib.parse import quote, urlencode

from pydantic import BaseModel, Field
from sqlalchemy import select

from mixlab.bundles.provenance import run_provenance
from mixlab.errors import NotFoundError, hint
from mixlab.lineage.binding import check_binding
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import ArtifactRow, RunStepRow
from mixlab.lineage.origins import parse_run
from mixlab.lineage.trained_runs import artifact_handle, checkpoint_of, run_by_id
from mixlab.remote.messages import ModelFiles, SizedFile
from mixlab.remote.replica import result_file_url
from mixlab.report.frames import ITEM_FILES
from mixlab.steps.models.checkpoint_listing import (
    FileSource,
    StoredFile,
    digest_of,
    list_checkpoint,
    size_of,
)
from mixlab.storage.artifacts import ArtifactHandle

CURVE = "curve.parquet"


class CurveFile(SizedFile):
    """A Parquet file with one row for each training step, from the run's first phase on."""

    phase: str
    sources: list[str] = Field(description="The column `loss/N` is that of source number N here.")


class ItemFile(SizedFile):
    """A Parquet file with one row for each item or held-out document."""

    evaluation: str


class CurveFiles(BaseModel):
    run: str
    files: list[CurveFile]


class ItemFiles(BaseModel):
    run: str
    files: list[ItemFile]


def _describe(file: FileSource, name: str, url: str) -> dict[str, Any]:
    return {"name": name, "url": url, "sha256": digest_of(file), "size": size_of(file)}


class RunModel:
    """The checkpoint that `RUN` or `RUN@STEP` names, with its tokenizer and the code of both."""

    def __init__(self, name: str, phase_name: str | None) -> None:
        if (named := parse_run(name)) is None:
            raise NotFoundError(
                "This is not a run's id. GET /v1/studies/{id} lists a study's runs."
            )
        with run_by_id(named.id) as (session, run):
            untrained = NotFoundError(f"{run.name} has not finished training, so has no model yet.")
            if not any(step.artifact for step in run.steps):  # Its data may be missing too.
                raise untrained
            phase, at = checkpoint_of(session, run, phase_name, named.step)
            if phase.made is None:
                raise untrained
            trained = artifact_handle(phase.made, "model")
            provenance = run_provenance(session, run, phase_name, named.step)
        self._run, self._phase, self._asked = run.id, phase.name, (phase_name, named.step)
        self._step = trained.facts.get("steps", 0) if at is None else at
        tokenizer, is_trained = phase.inputs["tokenizer"], phase.step is not None
        self._files = list_checkpoint(
            trained, at, tokenizer, phase.conventions, is_trained=is_trained, provenance=provenance
        )

    def file(self, name: str) -> FileSource:
        if name not in self._files:
            raise NotFoundError(f"The model has no such file. {hint(name, self._files)}")
        return self._files[name]

    def listing(self) -> ModelFiles:
        phase, step = self._asked
        model = f"/v1/runs/{self._run}{'' if step is None else f'@{step}'}/model"
        query = "" if phase is None else f"?{urlencode({'phase': phase})}"
        files = [
            SizedFile(**_describe(file, name, f"{model}/{quote(name)}{query}"))
            for name, file in self._files.items()
        ]
        return ModelFiles(run=self._run, phase=self._phase, step=self._step, files=files)


def _describe_result(made: ArtifactHandle, file: str, name: str) -> dict[str, Any]:
    url = result_file_url(made.artifact.location, file)
    return _describe(StoredFile(made, file), f"{name}.parquet", url)


def list_curves(run_id: str) -> CurveFiles:
    """List the curve of each phase that has ended."""
    with run_by_id(run_id) as (_, run):
        made = {s.step_key: artifact_handle(s.artifact, "curve") for s in run.steps if s.artifact}
    files = [
        CurveFile(**_describe_result(trained, CURVE, name), phase=name, sources=phase["sources"])
        for name, phase in run.phases.items()
        if (trained := made.get(phase["key"])) and CURVE in trained.files
    ]
    return CurveFiles(run=run.id, files=files)


def list_items(run_id: str) -> ItemFiles:
    """List the per-item scores of each evaluation that has ended."""
    with run_by_id(run_id) as (_, run):
        scored = [
            (step.metric.replace("/*", ""), artifact_handle(step.artifact, "scores"))
            for step in run.steps
            if step.metric and step.artifact and run.status != "diverged"
        ]
    files = [
        ItemFile(**_describe_result(made, file, name), evaluation=name)
        for name, made in scored
        for file in ITEM_FILES
        if file in made.files
    ]
    return ItemFiles(run=run.id, files=files)


def result_file(artifact_id: str, name: str) -> StoredFile:
    """Return the curve or the per-item scores in an artifact that some run reports."""
    check_binding()
    with transaction(write=False) as session:
        reported = select(ArtifactRow).join(RunStepRow).where(ArtifactRow.attempt_id == artifact_id)
        made = session.scalar(reported.limit(1))
        if made is None or name not in made.files or name not in (CURVE, *ITEM_FILES):
            raise NotFoundError(
                "No run has this file. GET /v1/runs/{id}/curves and /items list them."
            )
        return StoredFile(artifact_handle(made, "file"), name)
