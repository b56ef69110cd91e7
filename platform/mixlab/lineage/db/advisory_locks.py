"""Holds all of a process's Postgres advisory locks on one connection."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from sqlalchemy import URL, Connection, text

from mixlab.errors import MixlabError, UnavailableError
from mixlab.lineage.db.database import database_name, engine, translate_errors
from mixlab.lineage.db.lock_wait import LockHolder
from mixlab.lineage.db.postgres import WatchedConnection, advisory_holder

T = TypeVar("T")
_TURN_SECONDS = 10


class AdvisoryLocks:
    """A process's advisory locks. A thread takes them again whenever the connection is lost."""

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
        with self._exclusive():
            if self._connection:
                with suppress(MixlabError):  # It may have been lost while no lock was held.
                    self._use(_ping)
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
                f"The lineage database {database_name(self.url)} does not answer. "
                "Check that Postgres is up."
            )
        try:
            yield
        finally:
            self._mutex.release()

    def _use(self, work: Callable[[Connection], T]) -> T:
        """Run `work` on the connection, opening it first if needed and discarding it on failure."""
        try:
            with translate_errors(self.url):
                if self._connection is None:
                    connection = engine(self.url).connect()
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


def _ping(connection: Connection) -> None:
    connection.execute(text("SELECT 1"))


def _watch(connection: Connection) -> None:
    """Check the connection. Wait for a suspended server, since it still has the locks."""
    watched = connection.connection.driver_connection
    assert isinstance(watched, WatchedConnection)
    watched.outlasts_outage = True
    if connection.scalar(text("SELECT pg_is_in_recovery()")):
        raise UnavailableError("The server is a standby, whose locks exclude nobody.")
    watched.outlasts_outage = False
