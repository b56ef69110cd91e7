"""Run a generated Python program and its tests in a bubblewrap sandbox.

The program sees the files of the system, Python and NumPy, all read-only, and a small /tmp. It has
no network, no environment variables and no other process, and its time and memory are limited.
"""

import errno
import json
import os
import platform
import secrets
import shutil
import struct
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from mixlab.errors import MixlabError

SECONDS = 5
MEMORY = 2**30
SCRATCH = 16 * 2**20

Verdict = Literal["passed", "failed", "timed out"]

# The program and its tests are compiled separately, so that neither can comment out the other.
# The runner reports a secret if the tests ran to their end, and otherwise the error.
_RUN = f"""
import json, os, resource, sys
def main(seconds, report, write=os.write, leave=os._exit):
    said, *sources = json.loads(sys.stdin.buffer.read())
    for name, most in dict(AS={MEMORY}, CPU=seconds, CORE=0, NOFILE=64).items():
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
    names = dict(__name__="program")
    try:
        for source in sources:
            exec(compile(source, "program", "exec"), names)
    except BaseException as error:
        said = (type(error).__name__ + ": " + str(error))[:200].rstrip(": ")
    write(report, said.encode(errors="replace"))
    leave(0)
main(*map(int, sys.argv[1:]))
"""
_SYSTEM = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache")
# By machine: its seccomp architecture, the number of `clone`, and the numbers of the other system
# calls that could evade the memory limit.
_CALLS = {
    "x86_64": (0xC000003E, 56, (57, 58, 435, 29, 319)),  # fork, vfork, clone3, shmget, memfd_create
    "aarch64": (0xC00000B7, 220, (435, 194, 279)),
}


class ProgramResult(NamedTuple):
    verdict: Verdict
    error: str = ""
    """The exception that ended the program, if one did."""


def _seccomp_filter() -> bytes:
    """Return a seccomp filter that forbids new processes. RLIMIT_NPROC would not bind root."""
    architecture, clone, refused = _CALLS[platform.machine()]
    load, equals, at_least, has_bits, give = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, refuse = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x50000 | errno.ENOSYS)
    program = [(load, 0, 0, 4), (equals, 1, 0, architecture), refuse]
    program += [(load, 0, 0, 0), (at_least, 0, 1, 0x40000000), refuse]
    program += [step for call in refused for step in ((equals, 0, 1, call), refuse)]
    program += [(equals, 0, 3, clone), (load, 0, 0, 16), (has_bits, 1, 0, 0x10000), refuse, allow]
    return b"".join(struct.pack("HBBI", *step) for step in program)


def _run(program: str, tests: str, seconds: int, errors: int) -> tuple[ProgramResult, bytes]:
    """Run the program and its tests. Also return bubblewrap's stderr, if `errors` is a pipe."""
    python, secret = os.path.realpath(sys.executable), secrets.token_hex(16)
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    with (
        tempfile.TemporaryFile(buffering=0) as rules,
        os.fdopen(reading, "rb", buffering=0) as report,
        os.fdopen(writing, "wb", buffering=0),
    ):
        rules.write(_seccomp_filter())
        rules.seek(0)
        command = [str(shutil.which("bwrap")), "--unshare-all", "--unshare-user"]
        command += ["--cap-drop", "ALL"]
        command += ["--die-with-parent", "--new-session", "--seccomp", str(rules.fileno())]
        command += ["--size", str(SCRATCH), "--tmpfs", "/tmp", "--chdir", "/tmp", "--dev", "/dev"]
        for path in (*_SYSTEM, sys.base_prefix, python):
            command += ["--ro-bind-try", path, path]
        for name in ("numpy", "numpy.libs"):
            folder = Path(np.__file__).parents[1] / name
            command += ["--ro-bind-try", str(folder), f"/packages/{name}"]
        command += ["--remount-ro", "/dev", "--remount-ro", "/"]
        variables = {"PYTHONHASHSEED": "0", "PYTHONHOME": sys.base_prefix}
        variables |= {"PYTHONPATH": "/packages", "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(
            [*command, python, "-s", "-S", "-P", "-B", "-c", _RUN, str(seconds), str(writing)],
            input=json.dumps([secret, program, tests]).encode(),
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=variables,
            pass_fds=[rules.fileno(), writing],
            timeout=6 * seconds,  # The real limit is on CPU time, which other load does not use.
            check=False,
        )
        said = (report.read(1024) or b"").decode(errors="replace")
    if said == secret:
        return ProgramResult("passed"), done.stderr
    return ProgramResult("timed out" if done.returncode == 128 + 9 else "failed", said), done.stderr


@cache
def check_sandbox() -> None:
    """Raise if the sandbox cannot start, because every program would then seem to fail."""
    if not shutil.which("bwrap") or platform.machine() not in _CALLS:
        raise MixlabError(
            "Running generated code needs bubblewrap, on x86-64 or Arm Linux. Install it "
            "(apt-get install bubblewrap), or score code by likelihood alone."
        )
    tried, errors = _run("import collections, math, re", "", SECONDS, subprocess.PIPE)
    if tried.verdict != "passed":
        said = tried.error or errors.decode(errors="replace").strip()[-300:]
        raise MixlabError(
            f"The sandbox does not start here ({said}). It needs bubblewrap 0.7 or later and user "
            "namespaces. Allow those, or score code by likelihood alone."
        )


def run_tests(program: str, tests: str, seconds: int = SECONDS) -> ProgramResult:
    check_sandbox()
    try:
        return _run(program, tests, seconds, subprocess.DEVNULL)[0]
    except subprocess.TimeoutExpired:
        return ProgramResult("timed out")
