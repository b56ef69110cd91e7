"""The process that runs a study's flow, started by `launch` under a guard.

Being a process of its own keeps Ray's and Prefect's settings, signal handlers and logs out of
the caller's, which may be a notebook. It writes events as JSON lines to standard output, and
the end of standard input tells it to stop.
"""

import json
import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from mixlab.analysis.results import Results
from mixlab.errors import InputError, UnavailableError
from mixlab.flows.execution import Event, Execution
from mixlab.flows.recovery import reconcile
from mixlab.lineage.recorder import StudyRecorder
from mixlab.redaction import describe, redact_logs
from mixlab.retry import announce_to
from mixlab.services.servers import prefect_server
from mixlab.steps.models.train import Train

if TYPE_CHECKING:
    from mixlab.cluster.pool import WorkerPool


class _Driver:
    def __init__(self, scratch: Path, emit: Callable[[Event], None]) -> None:
        self.scratch, self.emit = scratch, emit
        self.execution: Execution | None = None

    def watch_for_stop(self) -> None:
        os.read(0, 1)
        if self.execution is None:  # still starting, with nothing to wind up
            os._exit(1)
        self.execution.stopping.set()

    def run(self, record: StudyRecorder, ended: Results | None) -> None:
        plan = record.plan
        if ended:
            self.emit({"stage": "Filling in MLflow"})
            if failure := reconcile(ended, plan):
                self.emit({"note": failure})
            return
        if record.given_flow_run and not record.job:  # only a pause gives it one
            from mixlab.flows.study_flow import await_resume

            if not await_resume(record, self.emit):
                return
        self.emit({"stage": "Starting Prefect, Ray and MLflow"})
        with prefect_server() as own_server:
            if plan.pending:
                from mixlab.cluster.connection import connect

                connect(self.scratch)
            execution = Execution(record, self.emit)
            pool = self._start_pool(execution) if plan.pending else None
            from mixlab.flows.study_flow import StudyFlow
        self.execution = execution
        with announce_to(execution.on_outage):
            StudyFlow(execution, pool, has_ui=own_server is None).run()

    def _start_pool(self, execution: Execution) -> "WorkerPool":
        from mixlab.cluster.pool import WorkerPool

        compute = execution.plan.study.compute
        pool = WorkerPool(self.scratch, execution.receive, compute.wait, execution.on_wait)
        trainings = sum(isinstance(node.step, Train) for node in execution.plan.pending)
        if compute.workers == 1 and compute.device == "cpu":  # only those workers are reused
            # torch's optimizers import its compiler
            pool.warm_up(["mixlab.train.loop", "torch._dynamo"], trainings)
        return pool


def main(scratch: Path) -> None:
    events, writing = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)  # whatever a library or a child prints goes to the log
    redact_logs()

    def emit(event: Event) -> None:
        with writing:
            try:
                print(json.dumps(event), file=events, flush=True)
            except BrokenPipeError:  # the caller was killed; the stop is on its way
                return

    driver = _Driver(scratch, emit)
    threading.Thread(target=driver.watch_for_stop, daemon=True).start()
    try:
        driver.run(*pickle.loads((scratch / "task.pickle").read_bytes()))
    except Exception as error:
        logging.getLogger("mixlab").exception("The driver failed")
        kind = "unavailable" if isinstance(error, UnavailableError) else "crashed"
        emit({"refused" if isinstance(error, InputError) else kind: describe(error)})
    sys.stdout.flush()
    os._exit(0)  # the guard stops the services, sooner than their own exit hooks would


if __name__ == "__main__":
    main(Path(sys.argv[1]))
