"""How an execution of a study ended, and the report that says so."""

from contextlib import suppress
from dataclasses import dataclass, field

from mixlab.analysis.results import Results, RunResult, Status
from mixlab.patience import patiently
from mixlab.storage.storage import DamagedError
from mixlab.store.artifacts import Artifact, Artifacts
from mixlab.store.reports import local_report, store_report
from mixlab.study.graph import Run
from mixlab.study.plan import Plan
from mixlab.study.record import Record
from mixlab.study.results import read_results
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
    with Artifacts(patient=True).opened(trained, lambda name: name == "curve.parquet") as opened:
        return read_curve(opened.folder)


def conclude(record: Record, ending: Ending) -> Results:
    """Settles every run, and gives the results as they will be once the study is closed."""
    record.settle(None, ending.failures, ending.stopped or "failed")
    return patiently(read_results)(record.id, by_id=True, standing=ending.standing(record.plan))


def with_report(record: Record, results: Results) -> Results:
    from mixlab.analysis.report import render_report

    plan = record.plan
    runs: dict[str, Run] = {run.name: run for run in plan.runs if run.train.key in plan.artifacts}

    def curve_of(result: RunResult) -> list[Row]:
        with suppress(DamagedError):
            if run := runs.get(result.name):
                return with_names(stored_curve(plan.artifacts[run.train.key]), run.trained_on)
        return []

    versions = {
        f"Trained by mixlab {origin['code_version']} with torch {origin['libraries']['torch']}, "
        f"on {origin['hardware']['device']} ({origin['hardware']['processor']})."
        for origin in (plan.artifacts[run.train.key].origin for run in runs.values())
    }
    page = render_report(results, plan.study.text, sorted(versions), curve_of)
    record.note(report=(name := store_report(results.name, results.revision, page)))
    return results.model_copy(update={"report": local_report(name)})
