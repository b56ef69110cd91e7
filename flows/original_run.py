"""Find the run that trained the model which another study evaluates, and link to it."""

import logging
import re
from typing import NamedTuple

from sqlalchemy import select

from mixlab.errors import NotFoundError, UnavailableError
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import RunRow, RunStepRow
from mixlab.lineage.recorder import StudyRecorder
from mixlab.redaction import describe
from mixlab.report.export import escape_markdown
from mixlab.tracking.mlflow_client import mlflow_ui, open_client


def read_run_id(given: str) -> tuple[str, str | None]:
    """Resolve mixlab's id of a run, a prefix of that id, or the run's id in MLflow.

    MLflow also gives the study's id. Several studies may share a run under different names.
    """
    if not re.fullmatch("[0-9a-f]{32}", given):
        return given, None
    try:
        tags = open_client().get_run(given).data.tags
    except Exception as error:
        if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
            raise NotFoundError(f"MLflow has no run with the id '{given}'.") from None
        raise UnavailableError(
            f"MLflow does not say which run this is: {describe(error)}"
        ) from error
    if "mixlab.run_id" not in tags:
        raise NotFoundError(
            f"MLflow's run '{tags.get('mlflow.runName', given)}' is not one trained model. "
            "Expand an arm, and take the id of one of its seeds."
        )
    return tags["mixlab.run_id"], tags.get("mixlab.study_id")


class OriginalRun(NamedTuple):
    title: str
    url: str | None
    """The address of the run's page in MLflow."""

    def sentence(self) -> str:
        title = escape_markdown(self.title)
        link = f"[{title}]({self.url})" if self.url else title
        return f"The model is that of {link}."


def find_original(record: StudyRecorder) -> OriginalRun | None:
    """Return the run that trained the model, if this study's only run reuses another study's."""
    plan = record.plan
    if len(plan.runs) != 1 or (run := plan.runs[0]).train.key not in plan.artifacts:
        return None
    query = (
        select(RunRow)
        .join(RunStepRow)
        .where(RunStepRow.step_key == run.train.key, RunStepRow.artifact_id.is_not(None))
        .order_by(RunRow.name != run.name, RunRow.number)
    )
    with transaction(write=False) as session:
        row = session.scalar(query.limit(1))
        if row is None or row.study.name == plan.study.name:
            return None
        study = row.study
    title = f"{row.name} in {study.name}, revision {study.revision} (run {row.id})"
    return OriginalRun(title, _mlflow_url(study.name, study.id, row.id))


def _mlflow_url(name: str, study_id: str, run_id: str) -> str | None:
    """Return the address of a run's page, or None, since MLflow must never fail a study."""
    try:
        if (ui := mlflow_ui()) and (
            found := (client := open_client()).get_experiment_by_name(name)
        ):
            runs = client.search_runs([found.experiment_id], f"tags.`mixlab.run_id` = '{run_id}'")
            if runs:
                run = max(runs, key=lambda run: run.data.tags.get("mixlab.study_id") == study_id)
                return f"{ui}/#/experiments/{found.experiment_id}/runs/{run.info.run_id}"
    except Exception as error:
        logging.getLogger(__name__).warning("MLflow failed: %s", describe(error))
    return None
