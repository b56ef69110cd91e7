"""How an execution of a study ended, and the report that says so."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mixlab.analysis.results import Results, RunResult, Status
from mixlab.lineage.record import Record
from mixlab.lineage.results import read_measured, read_results
from mixlab.patience import patiently
from mixlab.planning.plan import Plan
from mixlab.report.funnel import data_tables
from mixlab.report.history import history_of
from mixlab.report.model_tables import model_tables
from mixlab.storage.artifacts import Artifact, Artifacts, Stored
from mixlab.storage.reports import local_report, store_report
from mixlab.storage.storage import DamagedError
from mixlab.train.curve import Row, read_curve, with_names


@dataclass
class Ending:
    failures: dict[str, str] = field(default_factory=dict)
    """The errors of failed steps, by key."""
    stopped: Status | None = None
    """Why the study did not run to its end, if it did not."""
    error: str | None = None

    def standing(self, plan: Plan) -> tuple[Status, str | None]:
        if not plan.pending:
            return "finished", None
        failed = f"{len(self.failures)} step(s) failed." if self.failures else None
        return self.stopped or "failed", self.error or failed


def stored_curve(trained: Artifact) -> list[Row]:
    with Stored(Artifacts(patient=True), trained).only(["curve.parquet"]).opened() as folder:
        return read_curve(folder)


def conclude(record: Record, ending: Ending) -> Results:
    """Settles every run, and gives the results as they will be once the study is closed."""
    record.settle(None, ending.failures, ending.stopped or "failed")
    return patiently(read_results)(record.id, by_id=True, standing=ending.standing(record.plan))


def with_report(record: Record, results: Results) -> Results:
    from mixlab.report.page import render_report

    plan = record.plan
    runs = {run.name: (run, made) for run in plan.runs if (made := plan.furthest(run))}

    def curve_of(result: RunResult) -> list[Row]:
        with suppress(DamagedError):
            if result.name in runs:
                run, made = runs[result.name]
                return with_names(stored_curve(made), run.last.sources)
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
        patiently(read_measured)(record.id).points,
        patiently(history_of)(record.id),
    )
    record.note(report=(name := store_report(results.name, results.revision, page)))
    return results.model_copy(update={"report": local_report(name)})
