"""Named locks that are released when their holder dies: file locks, and Postgres's if shared.

The locks prevent duplicate work and show whether a process is still alive. Results do not depend on
them: if Postgres drops one during a restart, the first manifest written still wins.

A lock's file names its holder, and afterwards the error that ended that holder. The first note
allocates the file's block, so the error can be written even when the disk is full.
"""

import fcntl
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from sqlalchemy import URL, Connection, text
from sqlalchemy.orm import Session

from mixlab.environment import home, writable_home
from mixlab.errors import MixlabError, UnavailableError, root_cause
from mixlab.files import is_locked, json_digest
from mixlab.lineage.db import database
from mixlab.lineage.db.lock_wait import BUSY_SECONDS, LockHolder, LockWait, process_name
from mixlab.lineage.db.tables import StudyRow
from mixlab.redaction import describe
from mixlab.retry import with_retries

T = TypeVar("T")

_TURN_SECONDS = 10
_MAX_CAUSE = 600  # characters, so that a note fits in one block


def _path(name: str) -> Path:
    return home() / "locks" / json_digest(name)[:24]


def _number(name: str) -> int:
    return int(json_digest(name)[:15], 16)


class AdvisoryLocks:
    """A process's Postgres locks, all on one connection. A thread retakes them if it is lost."""

    def __init__(self, url: URL) -> None:
        self.url = url
        self._wanted: set[int] = set()
        self._granted: set[int] = set()
        """The locks that the connection holds. They differ from `_wanted` only around an outage."""
        self._connection: Connection | None = None
        self._mutex = threading.Lock()
        threading.Thread(target=self._keep_locks, daemon=True).start()

    def take(self, number: int) -> LockHolder | None:
        """Take the lock and return None, or return its holder."""
        from mixlab.lineage.db.postgres import advisory_holder

        with self._exclusive():
            if self._connection:
                with suppress(MixlabError):  # It may have been lost while no lock was held.
                    self._use(lambda connection: connection.execute(text("SELECT 1")))
            if number in self._wanted or not self._lock(number):
                return self._use(lambda connection: advisory_holder(connection, number))
            self._wanted.add(number)
            return None

    def release(self, number: int) -> None:
        """Release the lock. If Postgres does not answer, the thread releases it later."""
        self._wanted.discard(number)
        with suppress(MixlabError), self._exclusive():
            self._unlock_unwanted()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if not self._mutex.acquire(timeout=_TURN_SECONDS):
            raise UnavailableError(
                f"The lineage database {database.database_name(self.url)} does not answer. "
                "Check that Postgres is up."
            )
        try:
            yield
        finally:
            self._mutex.release()

    def _use(self, work: Callable[[Connection], T]) -> T:
        """Run `work` on the connection, opening it first if needed and discarding it on failure."""
        try:
            with database.translate_errors(self.url):
                if self._connection is None:
                    connection = database.engine(self.url).connect()
                    self._connection = connection.execution_options(isolation_level="AUTOCOMMIT")
                return work(self._connection)
        except MixlabError:
            if self._connection:
                self._connection.invalidate()
                self._connection.close()
            self._connection, self._granted = None, set()
            raise

    def _call(self, function: str, number: int) -> bool:
        query = text(f"SELECT {function}(CAST(:key AS bigint))")
        return bool(self._use(lambda connection: connection.scalar(query, {"key": number})))

    def _lock(self, number: int) -> bool:
        if number not in self._granted and self._call("pg_try_advisory_lock", number):
            self._granted.add(number)
        return number in self._granted

    def _unlock_unwanted(self) -> None:
        for number in self._granted - self._wanted:
            self._call("pg_advisory_unlock", number)
            self._granted.discard(number)

    def _keep_locks(self) -> None:
        while True:
            time.sleep(0.5)
            with self._mutex, suppress(MixlabError):
                if self._granted:
                    self._use(_watch)
                self._unlock_unwanted()
                for number in self._wanted - self._granted:
                    self._lock(number)


def _watch(connection: Connection) -> None:
    """Check the connection. Wait for a suspended server, since it still has the locks."""
    from mixlab.lineage.db.postgres import WatchedConnection

    watched = connection.connection.driver_connection
    assert isinstance(watched, WatchedConnection)
    watched.outlasts_outage = True
    if connection.scalar(text("SELECT pg_is_in_recovery()")):
        raise UnavailableError("The server is a standby, whose locks exclude nobody.")
    watched.outlasts_outage = False


_advisory = cache(AdvisoryLocks)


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
        return LockHolder(note.get("holder", LockHolder().name), note.get("turn", ""))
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
            if database.is_shared():
                advisory = _advisory(database.database_url())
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
    if (here := is_locked(_path(name))) or not database.is_shared(session.get_bind().engine.url):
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
