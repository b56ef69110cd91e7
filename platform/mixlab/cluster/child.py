"""Run a function in a guarded Python subprocess, which sends typed events back to its parent.

The parent calls `start_child`, and the child's module calls `child_main`. Events are pickled to
the child's standard output, and the end of its standard input tells it to stop.
"""

import gc
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mixlab.cluster.guard import guarded_process, scratch_folder
from mixlab.errors import InputError, MixlabError, UnavailableError
from mixlab.redaction import describe, redact_logs

FailureKind = Literal["refused", "unavailable", "crashed"]
GC_THRESHOLD = 50_000
"""At Python's default of 700, garbage collection adds seconds to importing Prefect or Ray."""


class Result(NamedTuple):
    """The event that carries what the parent is waiting for."""

    value: Any


class Failure(NamedTuple):
    """The event for an error: the user's input was refused, a service is down, or anything else."""

    kind: FailureKind
    message: str


class Child(NamedTuple):
    """The parent's handle on a running child."""

    process: "subprocess.Popen[bytes]"
    """The child's guard, whose exit status is the child's."""
    log: Path

    def events(self) -> Iterator[Any]:
        """Yield the child's events until it ends. One that a kill has cut off is dropped."""
        assert self.process.stdout
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(self.process.stdout)

    def result(self, if_dead: str, on_event: Callable[[Any], None] = lambda event: None) -> Any:
        """Wait for a Result, and return its value. A Failure or the child's death is raised."""
        for event in self.events():
            if isinstance(event, Result):
                return event.value
            if isinstance(event, Failure):
                if event.kind == "refused":
                    raise InputError(event.message)
                raise MixlabError(f"{event.message} The log is {self.log}.")
            on_event(event)
        raise MixlabError(f"{if_dead} The log is {self.log}.")

    def stop(self) -> None:
        """Tell the child to stop. Its guard kills it if it has not ended within seconds."""
        assert self.process.stdin
        self.process.stdin.close()


@contextmanager
def start_child(
    module: str,
    *arguments: object,
    environment: Mapping[str, str],
    log: Path,
    keep: Sequence[int] = (),
) -> Iterator[Child]:
    """Run `python -m module` until the block ends, and pass it arguments that can be pickled.

    The file descriptors in `keep`, such as locks, stay open until all of its processes have ended.
    """
    task, scratch = pickle.dumps(arguments), scratch_folder()
    (scratch / "task.pickle").write_bytes(task)
    log.parent.mkdir(exist_ok=True)
    command = [sys.executable, "-P", "-m", module, str(scratch)]
    with (
        log.open("ab") as file,
        guarded_process(
            command, environment=environment, scratch=scratch, log=file, keep=keep
        ) as guard,
    ):
        yield Child(guard, log)


class Parent:
    """The child's handle on the process that started it."""

    def __init__(self) -> None:
        self.scratch = Path(sys.argv[1])
        self.on_stop: Callable[[], object] = lambda: os._exit(1)
        """This is called when the parent says to stop or dies. The default exits at once."""
        self._events, self._writing = os.fdopen(os.dup(1), "wb"), threading.Lock()
        os.dup2(2, 1)  # Whatever a library or a subprocess prints goes to the log.
        threading.Thread(target=self._wait_for_stop, daemon=True).start()

    def _wait_for_stop(self) -> None:
        os.read(0, 1)
        self.on_stop()

    def emit(self, event: object) -> None:
        """Send an event, unless the parent has been killed."""
        with self._writing, suppress(BrokenPipeError):
            self._events.write(pickle.dumps(event))
            self._events.flush()


def child_main(function: Callable[..., None]) -> None:
    """Call `function(parent, *arguments)`, send any error as a Failure, and exit."""
    gc.set_threshold(GC_THRESHOLD)
    parent = Parent()
    redact_logs()
    try:
        function(parent, *pickle.loads((parent.scratch / "task.pickle").read_bytes()))
    except Exception as error:
        logging.getLogger("mixlab").exception("The process failed")
        kind: FailureKind = "unavailable" if isinstance(error, UnavailableError) else "crashed"
        parent.emit(Failure("refused" if isinstance(error, InputError) else kind, describe(error)))
    sys.stdout.flush()
    os._exit(0)  # The guard stops the services sooner than their own exit hooks would.
