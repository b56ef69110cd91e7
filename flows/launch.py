"""Runs a planned study from the caller's process, which stays light and stays in charge."""

import json
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from mixlab.analysis.results import Results, Status
from mixlab.cluster.guard import guarded, scratch_folder
from mixlab.environment import home, service_environment
from mixlab.errors import InputError
from mixlab.files import locked
from mixlab.flows.execution import Event
from mixlab.flows.mirror import tracking_digest
from mixlab.study.plan import Plan, find_artifacts
from mixlab.study.record import Record, study_lock
from mixlab.study.results import read_results, write_report


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, once the study has been wound up."""

    def __init__(self, results: Results) -> None:
        super().__init__()
        self.results = results


@dataclass
class _Ending:
    failures: dict[str, str] = field(default_factory=dict)
    stopped: Status | None = None
    error: str | None = None
    refused: bool = False


def run_plan(plan: Plan, watch: Callable[[Event], None] = lambda event: None) -> Results:
    """Does what is not cached, and writes the report. Ctrl-C raises Interrupted, afterwards."""
    name, ending = plan.study.name, _Ending()
    waiting = {"stage": f"Waiting for another `mixlab run` of {name} to end"}
    with locked(study_lock(name), on_wait=lambda: watch(waiting)) as lock:
        plan.artifacts = find_artifacts(plan.nodes)
        record = Record(plan)
        try:
            if plan.pending or record.tracked != tracking_digest(plan):
                _drive(record, lock, watch, ending)
        except KeyboardInterrupt:
            ending.stopped = "cancelled"
        plan.artifacts = find_artifacts(plan.nodes)
        record.close(ending.failures, ending.stopped, ending.error)
        if ending.refused:
            raise InputError(ending.error)
        results = read_results(name)
        results.report = str(write_report(results))
        record.note(report=results.report)
    if ending.stopped:
        raise Interrupted(results)
    return results


def _drive(record: Record, lock: int, watch: Callable[[Event], None], ending: _Ending) -> None:
    scratch, log = scratch_folder(), home() / "logs" / f"{record.id}.log"
    log.parent.mkdir(exist_ok=True)
    (scratch / "record.pickle").write_bytes(pickle.dumps(record))
    command = [sys.executable, "-P", "-m", "mixlab.flows.driver", str(scratch)]
    environment = service_environment()
    with (
        log.open("ab") as file,
        guarded(command, environment=environment, scratch=scratch, log=file, keep=[lock]) as guard,
    ):
        assert guard.stdout is not None
        try:
            for event in map(json.loads, guard.stdout):
                if event.get("error"):
                    ending.failures[event["key"]] = event["error"]
                elif "refused" in event:
                    ending.refused, ending.error = True, event["refused"]
                elif "crashed" in event:
                    ending.error = f"{event['crashed']} The log is {log}."
                watch(event)
        except KeyboardInterrupt:
            watch({"stage": "Stopping"})
            raise
    if guard.returncode:
        ending.error = f"The flow's process died with status {guard.returncode}. The log is {log}."
    elif ending.failures and not ending.error:
        ending.error = f"{len(ending.failures)} step(s) failed. The log is {log}."
