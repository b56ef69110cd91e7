"""Record one execution of a study in lineage: its start, each of its steps, and its end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mixlab.analysis.results import Results, Status
from mixlab.errors import MixlabError, root_cause
from mixlab.evals.metrics import principal_metrics
from mixlab.lineage.attempts import begin_attempt, fail_attempt, finish_attempt
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.locks import lock, study_lock
from mixlab.lineage.db.tables import JobRow, StudyRow
from mixlab.lineage.recorder import StudyRecorder, end_study
from mixlab.lineage.results import read_results
from mixlab.local.executor import Observer
from mixlab.planning.plan import Plan, find_artifacts
from mixlab.redaction import describe
from mixlab.report.finalize import StudyEnding, finalize_study, write_report
from mixlab.retry import with_retries
from mixlab.steps.attempt import Attempt, Send
from mixlab.steps.step import Node
from mixlab.storage.artifacts import Artifact


def fail_study(study_id: str, cause: str) -> bool:
    """Mark a running study as failed, or as queued if it has a job. Return whether it has one."""
    with transaction() as session:
        if (row := session.get_one(StudyRow, study_id)).status == "running":
            end_study(session, row, "queued" if row.is_due else "failed", cause)
        return row.is_due


@contextmanager
def open_study(
    plan: Plan, send: Send, job: JobRow | None = None
) -> Iterator[tuple[StudyRecorder, int]]:
    """Take the study's lock, mark the study as running, and yield its recorder and the lock.

    An error in the block fails the study. That write is not retried, as lineage may be the cause.
    """
    waiting = {"stage": f"Waiting for another run of {plan.study.name} to end"}
    with lock(study_lock(plan.study.name), lambda: send(waiting), patient=False) as descriptor:
        recorder = with_retries(StudyRecorder)(plan, job)
        try:
            yield recorder, descriptor
        except Exception as error:
            with suppress(MixlabError, OSError):
                fail_study(recorder.id, describe(root_cause(error)))
            raise


def finish_study(
    recorder: StudyRecorder,
    ending: StudyEnding,
    *,
    report: bool,
    track: Callable[[Results], object] | None = None,
    close: bool = True,
) -> Results:
    """End a study: set its runs' statuses, write its report, call `track`, and close it.

    The study is closed last, so whoever sees that it has ended finds its report and MLflow
    complete. A driver leaves the closing to the process that launched it.
    """
    status, error = ending.final_status(recorder.plan)
    results = finalize_study(recorder, ending)
    if report:
        results = write_report(recorder, results)
    if track:
        track(results)
    if not close:
        return results
    recorder.close(status, error)
    return with_retries(read_results)(recorder.id, by_id=True)


class LineageObserver(Observer):
    """Records attempts, artifacts and the statuses of runs, and sends an event for each change."""

    def __init__(self, recorder: StudyRecorder, send: Send) -> None:
        self.recorder, self.plan, self.send = recorder, recorder.plan, send
        self.failures: dict[str, str] = {}
        """The errors of the steps that have failed for good, by key."""

    def round_planned(self, longer: Plan) -> None:
        self.recorder.add_rounds(longer)
        # `mixlab gc` may have removed outputs before the recorder claimed them.
        longer.artifacts = find_artifacts(longer.nodes, patient=True)

    def round_started(self) -> None:
        self.recorder.update_runs(None, self.failures, "queued")
        number, later = len(self.plan.round_starts) + 1, len(self.plan.later_runs)
        what = f"up to {later:,} more run(s) come after it" if later else "the study's own seeds"
        self.send({"round": number, "stage": f"Round {number}: {what}"})

    def step_started(self, node: Node) -> None:
        self.status_changed(node, "running")

    def output_withdrawn(self, node: Node) -> None:
        note = "Its stored output is damaged or out of date, so it is made again."
        self.send({"note": f"{node.label}: {note}"})

    def attempt_started(self, attempt: Attempt) -> None:
        begin_attempt(attempt.id, attempt.key, self.recorder.id)

    def attempt_failed(self, attempt: Attempt, error: Exception) -> None:
        fail_attempt(attempt.id, describe(error))

    def scores_arrived(self, key: str, step: int, scores: dict[str, dict[str, float]]) -> None:
        self.plan.early_scores.update(scores)
        self.recorder.update_runs(self.plan.positions[key], self.failures, "running")
        for run in self.plan.runs_with(key):
            found = {m.rpartition("/")[0]: v for m, v in run.metrics(scores).items()}
            if listed := ", ".join(f"{m} {found[m]:.4f}" for m in principal_metrics(found)):
                self.send({"note": f"{run.name}, step {step:,}: {listed}"})

    def step_finished(self, node: Node, artifact: Artifact, *, reused: bool) -> None:
        finish_attempt(node.key, artifact)
        self.plan.artifacts[node.key] = artifact
        self.status_changed(node, "diverged" if artifact.diverged else "finished")

    def status_changed(self, node: Node, status: Status) -> None:
        self.send({"key": node.key, "status": status, "error": self.failures.get(node.key)})
        if positions := self.plan.positions[node.key]:
            self.recorder.update_runs(positions, self.failures, "running")
