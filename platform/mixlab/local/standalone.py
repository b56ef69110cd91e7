"""Run and record a whole study without Prefect, Ray or MLflow, as `mixlab train` does.

Under torchrun only the main rank writes to lineage, since the others may not reach the database.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mixlab.analysis.results import Results
from mixlab.errors import MixlabError
from mixlab.lineage.recorder import StudyRecorder
from mixlab.lineage.study_names import with_recorded_name
from mixlab.local.in_process import execute_plan
from mixlab.local.recording import LineageObserver, finish_study, open_study
from mixlab.planning.plan import Plan, find_artifacts
from mixlab.redaction import describe
from mixlab.report.finalize import StudyEnding
from mixlab.steps.attempt import Attempt, Send
from mixlab.train.parallel_context import ParallelContext


class _NoRetryObserver(LineageObserver):
    def attempt_failed(self, attempt: Attempt, error: Exception) -> None:
        self.failures[attempt.key] = describe(error)
        super().attempt_failed(attempt, error)


@contextmanager
def _interrupt_on_cancel(recorder: StudyRecorder) -> Iterator[None]:
    """Make SIGTERM and `mixlab cancel` raise KeyboardInterrupt during the block."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            with suppress(MixlabError):
                if recorder.is_cancelled() and not done.is_set():
                    os.kill(os.getpid(), signal.SIGTERM)
                    return

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        signal.signal(signal.SIGTERM, before)


def run_on_other_rank(plan: Plan) -> None:
    """Take part in `run_standalone`, once the main rank has found which steps are cached."""
    plan.artifacts = ParallelContext().broadcast(plan.artifacts)
    execute_plan(plan, cached=set(plan.artifacts))


def run_standalone(plan: Plan, send: Send = lambda event: None, *, report: bool = True) -> Results:
    """Run the study in this process, fill in `plan.artifacts`, and return the results.

    The first failure stops the study, and is recorded and raised. Call this on the main thread.
    """
    plan.study = with_recorded_name(plan).study
    with open_study(plan, send) as (recorder, _):
        observer, ending = _NoRetryObserver(recorder, send), StudyEnding()
        try:
            with _interrupt_on_cancel(recorder):
                # `mixlab gc` may have removed outputs before the recorder claimed them.
                plan.artifacts = find_artifacts(plan.nodes, patient=True)
                recorder.update_runs(None, {}, "queued")
                execute_plan(plan, send, observer, set(ParallelContext().broadcast(plan.artifacts)))
        except KeyboardInterrupt:
            ending.stopped = "cancelled"
        except Exception:
            with suppress(MixlabError):
                recorder.update_runs(None, observer.failures, "failed")
            raise
        return finish_study(recorder, ending, report=report and not ending.stopped)
