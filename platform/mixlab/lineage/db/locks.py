"""Named locks that are released when their holder dies: file locks, and Postgres's if shared.

The locks prevent duplicate work and show whether a process is still alive. Results do not depend on
them: if Postgres drops one during a restart, the first manifest written still wins.

A lock's file names its holder, and afterwards the error that ended that holder. The first note
allocates the file's block, so the error can be written even when the disk is full.
"""

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import URL, text
from sqlalchemy.orm import Session

from mixlab.environment import home, writable_home
from mixlab.errors import root_cause
from mixlab.files import is_locked, json_digest
from mixlab.lineage.db.database import database_url, is_shared
from mixlab.lineage.db.lock_wait import BUSY_SECONDS, LockHolder, LockWait, process_name
from mixlab.lineage.db.tables import StudyRow
from mixlab.redaction import describe
from mixlab.retry import with_retries

if TYPE_CHECKING:
    from mixlab.lineage.db.advisory_locks import AdvisoryLocks

_MAX_CAUSE = 600  # characters, so that a note fits in one block


def _path(name: str) -> Path:
    return home() / "locks" / json_digest(name)[:24]


def _number(name: str) -> int:
    return int(json_digest(name)[:15], 16)


@cache
def _advisory(url: URL) -> "AdvisoryLocks":
    from mixlab.lineage.db.advisory_locks import AdvisoryLocks

    return AdvisoryLocks(url)


def _read_note(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes().partition(b"\n")[0]))
    return {}


def _write_note(descriptor: int, **note: str) -> None:
    with suppress(OSError):
        os.pwrite(descriptor, f"{json.dumps(note)}\n".encode(), 0)


def _take_file(path: Path, descriptor: int) -> LockHolder | None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note = _read_note(path)
        return (
            LockHolder(note["holder"], note.get("turn", "")) if "holder" in note else LockHolder()
        )
    return None


@contextmanager
def lock(
    name: str, on_wait: Callable[[], None] | None = None, *, patient: bool = True
) -> Iterator[int]:
    """Hold the lock and yield its file descriptor. A child that inherits it holds the local lock.

    A wait is announced with the holder's name. If `patient` is False, an outage of Postgres raises
    UnavailableError at once, and so does a long wait unless there is an `on_wait` to report it.
    """
    waiting = LockWait(f"the lock '{name}'", None if patient or on_wait else BUSY_SECONDS)
    path, waited = _path(name), False

    def acquire(take: Callable[[], LockHolder | None], pause: float) -> None:
        nonlocal waited
        while holder := (with_retries(take) if patient or (waited and on_wait) else take)():
            if on_wait and not waited:
                on_wait()
            waited = True
            waiting.note(holder)
            time.sleep(pause)

    writable_home()
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        acquire(partial(_take_file, path, descriptor), 0.05)
        failure = _read_note(path).get("failure", "")
        _write_note(descriptor, holder=process_name(), turn=str(time.time_ns()), earlier=failure)
        try:
            if is_shared():
                advisory = _advisory(database_url())
                acquire(partial(advisory.take, _number(name)), 0.25)
                stack.callback(advisory.release, _number(name))
            failure = ""  # The previous holder's error stood until the lock was taken.
            try:
                yield descriptor
            except Exception as error:
                failure = describe(root_cause(error))[:_MAX_CAUSE]
                raise
        finally:
            if failure:
                _write_note(descriptor, failure=failure)
            else:
                os.ftruncate(descriptor, 0)


def last_failure(name: str) -> str | None:
    """Return the error that ended the lock's last holder here, or None if it was killed."""
    return _read_note(_path(name)).get("earlier" if is_locked(_path(name)) else "failure") or None


def is_held(session: Session, name: str) -> bool:
    """Return whether any process holds the lock, on this machine or through Postgres."""
    if (here := is_locked(_path(name))) or not is_shared(session.get_bind().engine.url):
        return here
    from mixlab.lineage.db.postgres import ADVISORY_LOCK

    # For a moment after Postgres restarts, holders are still coming back for their locks.
    query = text(
        "SELECT now() - pg_postmaster_start_time() < interval '10 seconds'"
        f" OR EXISTS (SELECT FROM pg_locks WHERE {ADVISORY_LOCK})"
    )
    return bool(session.scalar(query, {"key": _number(name)}))


def step_lock(key: str) -> str:
    """Return the name of the lock that a process holds while it runs this step."""
    return f"step {key}"


def study_lock(name: str) -> str:
    """Return the name of the lock that a process holds while it runs a study of this name."""
    return f"study {name}"


def is_running(session: Session, study: StudyRow) -> bool:
    """Return whether a live process runs the study. A killed one leaves its status behind."""
    return study.status == "running" and is_held(session, study_lock(study.name))
