"""Run a command so that neither it nor any process that it starts outlives the caller.

The caller keeps a pipe open to a small guard process. When the pipe closes, because the caller
is done or was killed, the command sees the end of its standard input and has a few seconds to
finish. The guard then kills what is left of its own session, and removes the scratch folder.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

GRACE_SECONDS = 12
_PR_SET_CHILD_SUBREAPER = 36


def scratch_folder() -> Path:
    """Create a private folder whose path is short enough for the sockets that Ray puts in it."""
    usual = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="mixlab-", dir=usual if len(usual) <= 20 else "/tmp"))


@contextmanager
def guarded_process(
    command: Sequence[str],
    *,
    environment: Mapping[str, str],
    scratch: Path,
    log: IO[bytes],
    keep: Sequence[int] = (),
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start the command under a guard, and yield the guard's process.

    The guard's output and exit status are the command's, and closing its input stops the command.

    `keep` lists file descriptors, such as locks, to stay open until everything has ended.
    """
    guard = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(scratch), *command],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        pass_fds=keep,
        start_new_session=True,  # Only the caller gets Ctrl-C, and it stops the command in order.
    )
    try:
        yield guard
    finally:
        assert guard.stdin is not None
        assert guard.stdout is not None
        guard.stdin.close()
        guard.stdout.read()
        guard.stdout.close()
        guard.wait()


def _others() -> list[psutil.Process]:
    found = set(psutil.Process().children(recursive=True))
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.getsid(process.pid) == os.getpid() != process.pid:
                found.add(process)
    return list(found)


def _main(scratch: str, *command: str) -> int:
    if sys.platform == "linux":  # Adopt orphans, so that they can be found and reaped.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(command)

    def kill_after_grace() -> None:
        os.read(0, 1)
        time.sleep(GRACE_SECONDS)
        child.kill()

    threading.Thread(target=kill_after_grace, daemon=True).start()
    status = child.wait()
    deadline = time.monotonic() + 30
    while (left := _others()) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=0.2)
    shutil.rmtree(scratch, ignore_errors=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
