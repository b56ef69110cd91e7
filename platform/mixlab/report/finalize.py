"""Works out how a study ended, and writes its report."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mixlab.analysis.results import Results, RunResult, Status
from mixlab.lineage.recorder import StudyRecorder
from mixlab.lineage.results import read_results, read_scores
from mixlab.planning.plan import Plan
from mixlab.report.data_tables import data_tables
from mixlab.report.history_tables import history_tables
from mixlab.report.model_tables import model_tables
from mixlab.retry import with_retries
from mixlab.storage.artifacts import Artifact, ArtifactHandle, ArtifactStore
from mixlab.storage.reports import local_report, store_report
from mixlab.storage.storage import DamagedError
from mixlab.train.metrics_log import MetricsRow, read_curve, with_source_names


@dataclass
class StudyEnding:
    failures: dict[str, str] = field(default_factory=dict)
    """The errors of failed steps, by key."""
    stopped: Status | None = None
    """Why the study did not run to its end, if it did not."""
    error: str | None = None

    def final_status(self, plan: Plan) -> tuple[Status, str | None]:
        """Return the study's status and error."""
        if not plan.pending:
            return "finished", None
        failed = f"{len(self.failures)} step(s) failed." if self.failures else None
        return self.stopped or "failed", self.error or failed


def stored_curve(trained: Artifact) -> list[MetricsRow]:
    with (
        ArtifactHandle(ArtifactStore(patient=True), trained)
        .only(["curve.parquet"])
        .open_folder() as folder
    ):
        return read_curve(folder)


def finalize_study(record: StudyRecorder, ending: StudyEnding) -> Results:
    """Record every run's final status, and return the results that the closed study will have."""
    record.update_runs(None, ending.failures, ending.stopped or "failed")
    return with_retries(read_results)(
        record.id, by_id=True, standing=ending.final_status(record.plan)
    )


def write_report(record: StudyRecorder, results: Results) -> Results:
    """Render and store the study's report, and return the results with its path."""
    from mixlab.report.page import render_report

    plan = record.plan
    runs = {run.name: (run, made) for run in plan.runs if (made := plan.latest_training(run))}

    def curve_of(result: RunResult) -> list[MetricsRow]:
        with suppress(DamagedError):
            if result.name in runs:
                run, made = runs[result.name]
                return with_source_names(stored_curve(made), run.last.sources)
        return []

    versions = {
        f"Trained by mixlab {origin['code_version']} with "
        f"{', '.join(f'{name} {number}' for name, number in origin['libraries'].items())}, "
        f"on {origin['hardware']['device']} ({origin['hardware']['processor']})."
        for origin in (made.origin for run, made in runs.values() if run.last.step.end)
    }
    details: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for run in plan.runs:
        for metric, node in run.evals.items():
            if metric.endswith("/*") and (scored := plan.artifacts.get(node.key)):
                details.setdefault(metric[:-2], {}).setdefault(run.arm.name, []).append(
                    scored.facts
                )
    page = render_report(
        results,
        plan.study.text,
        sorted(versions),
        curve_of,
        data_tables(plan),
        details,
        model_tables(plan),
        with_retries(read_scores)(record.id).points,
        with_retries(history_tables)(record.id),
    )
    record.note(report=(name := store_report(results.name, results.revision, page)))
    return results.model_copy(update={"report": local_report(name)})
