"""Run each stage of the GPU checks in its own process, so that a crash or hang ends only it."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

STAGES = ("kernels", "train", "resume", "inference")
STAGE_SECONDS = 450


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str
    remedy: str | None = None
    figures: dict[str, Any] | None = None
    """The measurements, as plain data."""


def run_process(name: str, command: Sequence[str], seconds: float) -> tuple[str, Check | None]:
    """Return the command's output, and a failed check if it failed or took too long."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        output, errors, cause = error.stdout, error.stderr, f"It took over {seconds:.0f} s."
    else:
        if not done.returncode:
            return done.stdout.decode(), None
        output, errors, cause = done.stdout, done.stderr, f"Its exit status was {done.returncode}."
    log = (errors or b"").decode(errors="replace").strip().splitlines()[-40:]
    remedy = f"To see all of its output, run: {' '.join(command)}"
    failure = Check(name, False, " ".join([cause, *log[-1:]]), remedy, {"log": log})
    return (output or b"").decode(), failure


def run_stage(name: str, device: str, seconds: float = STAGE_SECONDS) -> Iterator[Check]:
    command = [sys.executable, "-P", "-m", "mixlab.diagnostics.single_device", name, device]
    output, failure = run_process(name, command, seconds)
    # Libraries print here too.
    yield from (Check(**json.loads(x)) for x in output.splitlines() if x.startswith('{"name"'))
    if failure:
        yield failure
