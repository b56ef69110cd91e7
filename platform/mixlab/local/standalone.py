"""Runs a study for `mixlab train`: with no services, and recorded in lineage like any other.

Under torchrun only the first process keeps the record, since the others may not reach it.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mixlab.analysis.results import Results
from mixlab.errors import MixlabError, root_cause
from mixlab.lineage.attempts import begin_attempt, fail_attempt, finish_attempt
from mixlab.lineage.db.locks import lock, study_lock
from mixlab.lineage.recorder import StudyRecorder
from mixlab.lineage.results import read_results
from mixlab.lineage.study_names import with_recorded_name
from mixlab.local.in_process import execute_plan
from mixlab.planning.plan import Plan, find_artifacts
from mixlab.redaction import describe
from mixlab.report.finalize import StudyEnding, finalize_study, write_report
from mixlab.retry import with_retries
from mixlab.steps.attempt import Attempt, Send
from mixlab.train.parallel_context import ParallelContext


@contextmanager
def _interruptible(record: StudyRecorder) -> Iterator[None]:
    """SIGTERM and `mixlab cancel` act as Ctrl-C does."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            with suppress(MixlabError):
                if record.is_cancelled() and not done.is_set():
                    os.kill(os.getpid(), signal.SIGTERM)
                    return

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        signal.signal(signal.SIGTERM, before)


def _do_steps(record: StudyRecorder, send: Send, ending: StudyEnding) -> None:
    plan = record.plan

    @contextmanager
    def observe(attempt: Attempt) -> Iterator[None]:
        runs = [i for i, run in enumerate(plan.runs) if attempt.key in {n.key for n in run.nodes}]
        record.update_runs(runs, {}, "running")
        begin_attempt(attempt.id, attempt.key, record.id)
        try:
            yield
        except Exception as error:
            ending.failures[attempt.key] = describe(error)
            fail_attempt(attempt.id, describe(error))
            raise
        if made := attempt.output():
            finish_attempt(attempt.key, made)
            plan.artifacts[attempt.key] = made
            record.update_runs(runs, {}, "running")

    plan.artifacts = find_artifacts(plan.nodes, patient=True)
    record.update_runs(None, {}, "queued")
    ParallelContext().barrier()
    execute_plan(plan, send, observe)


def run_on_other_rank(plan: Plan) -> None:
    """What torchrun's other processes do, once the first has claimed the steps."""
    ParallelContext().barrier()
    execute_plan(plan)


def run_standalone(plan: Plan, send: Send) -> Results:
    """Stops at the first failure, which it records and raises. It fills in `plan.artifacts`."""
    plan.study = with_recorded_name(plan).study
    waiting = {"stage": f"Waiting for another run of {plan.study.name} to end"}
    with lock(study_lock(plan.study.name), lambda: send(waiting), patient=False):
        record, ending = StudyRecorder(plan), StudyEnding()
        try:
            with _interruptible(record):
                _do_steps(record, send, ending)
        except KeyboardInterrupt:
            ending.stopped = "cancelled"
        except Exception as error:
            with suppress(MixlabError):
                record.update_runs(None, ending.failures, "failed")
                record.close("failed", describe(root_cause(error)))
            raise
        results = finalize_study(record, ending)
        if not ending.stopped:
            write_report(record, results)
        record.close(*ending.final_status(plan))
    return with_retries(read_results)(record.id, by_id=True)
