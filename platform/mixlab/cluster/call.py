"""Calls one function on a group of workers, for a caller that is no study and has no Ray."""

import json
import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from mixlab.cluster.guard import guarded_process, scratch_folder
from mixlab.cluster.placement import CLUSTER_READY
from mixlab.cluster.resources import Resources
from mixlab.credentials import filter_secrets
from mixlab.environment import service_environment, writable_home
from mixlab.errors import MixlabError
from mixlab.redaction import describe, redact_logs

T = TypeVar("T")


def call_on_workers(
    function: Callable[[], T],
    workers: int,
    *,
    gpu: bool,
    wait: float = 1800,
    say: Callable[[str], None] = lambda note: None,
) -> T:
    """Runs the function on Ray Train workers in a process group, and returns rank 0's result.

    The workers are on the named cluster or on this machine, with a GPU each if `gpu` is set.
    The function and its result must pickle. `say` is told what a small cluster waits for.
    Ray runs in a process of its own under a guard, and any failure is a MixlabError.
    """
    task = pickle.dumps((function, Resources(workers, gpu=int(gpu)), wait))
    log, scratch = writable_home() / "logs" / "workers.log", scratch_folder()
    log.parent.mkdir(exist_ok=True)
    environment = filter_secrets(service_environment(), "ray", "s3", "hub")
    (scratch / "task.pickle").write_bytes(task)
    command = [sys.executable, "-P", "-m", __name__, str(scratch)]
    failure = "The process that started the workers died."
    with (
        log.open("ab") as file,
        guarded_process(command, environment=environment, scratch=scratch, log=file) as guard,
    ):
        assert guard.stdout is not None
        for event in map(json.loads, guard.stdout):
            if "result" in event:
                return cast(T, pickle.loads(bytes.fromhex(event["result"])))
            if "note" in event:
                say(event["note"])
            else:
                failure = event["error"]
    raise MixlabError(f"{failure} The log is {log}.")


def _end_with_input() -> None:
    os.read(0, 1)
    os._exit(1)


def _main(scratch: Path) -> None:
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    redact_logs()

    def emit(**event: str) -> None:
        print(json.dumps(event), file=events, flush=True)

    threading.Thread(target=_end_with_input, daemon=True).start()
    try:
        from mixlab.cluster.connection import connect
        from mixlab.cluster.pool import WorkerPool

        function, needs, wait = pickle.loads((scratch / "task.pickle").read_bytes())
        connect(scratch)
        pool = WorkerPool(
            scratch, lambda message: None, wait, lambda why: emit(note=why or CLUSTER_READY)
        )
        emit(result=pickle.dumps(pool.run_in_group(function, needs, "call")).hex())
    except Exception as error:
        logging.getLogger("mixlab").exception("The workers failed")
        emit(error=describe(error))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
    os._exit(0)
