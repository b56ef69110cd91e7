"""Named locks that end with their holder: on this machine, and through Postgres on all.

They prevent wasted work and tell the living from the dead. Results do not rest on them: if
Postgres drops one while it restarts, the first manifest still wins.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from sqlalchemy import URL, Connection, text
from sqlalchemy.orm import Session

from mixlab.environment import home
from mixlab.errors import MixlabError
from mixlab.files import is_locked, json_digest, locked
from mixlab.patience import patiently
from mixlab.store.database import database_url, engine, explained, is_shared


def _path(name: str) -> Path:
    return home() / "locks" / json_digest(name)[:24]


def _number(name: str) -> int:
    return int(json_digest(name)[:15], 16)


class _Advisory:
    """Holds all of this process's locks on one connection, and retakes them if it is lost."""

    def __init__(self, url: URL) -> None:
        self.url = url
        self.held: set[int] = set()
        self._lost: set[int] = set()
        self._connection: Connection | None = None
        self._turn = threading.Lock()
        threading.Thread(target=self._keep, daemon=True).start()

    def _ask(self, function: str, number: int) -> bool:
        try:
            with explained():
                if self._connection is None:
                    connection = engine(self.url).connect()
                    self._connection = connection.execution_options(isolation_level="AUTOCOMMIT")
                query = text(f"SELECT {function}(CAST(:key AS bigint))")
                return bool(self._connection.scalar(query, {"key": number}))
        except MixlabError:
            if self._connection:
                self._connection.invalidate()
                self._connection.close()
            self._connection, self._lost = None, set(self.held)
            raise

    def take(self, number: int) -> bool:
        with self._turn:
            if self._connection:
                with suppress(MixlabError):  # it may have been lost while nothing was held
                    self._ask("abs", 0)
            if taken := number not in self.held and self._ask("pg_try_advisory_lock", number):
                self.held.add(number)
            return taken

    def release(self, number: int) -> None:
        with self._turn, suppress(MixlabError):
            self.held.discard(number)
            if number not in self._lost:
                self._ask("pg_advisory_unlock", number)
            self._lost.discard(number)

    def _keep(self) -> None:
        while True:
            time.sleep(0.5)
            with self._turn, suppress(MixlabError):
                if self.held:
                    self._ask("abs", 0)
                for number in list(self._lost):
                    if self._ask("pg_try_advisory_lock", number):
                        self._lost.discard(number)


_advisory = cache(_Advisory)


@contextmanager
def holding(
    name: str, on_wait: Callable[[], None] = lambda: None, *, patient: bool = True
) -> Iterator[int]:
    """Yields a file descriptor. A child that inherits it holds the lock on this machine too."""
    with locked(_path(name), on_wait) as descriptor:
        if not is_shared():
            yield descriptor
            return
        advisory, number = _advisory(database_url()), _number(name)
        if not (patiently(advisory.take) if patient else advisory.take)(number):
            on_wait()
            while not patiently(advisory.take)(number):
                time.sleep(0.5)
        try:
            yield descriptor
        finally:
            advisory.release(number)


def is_held(session: Session, name: str) -> bool:
    if is_locked(_path(name)) or not is_shared():
        return is_locked(_path(name))
    # For a moment after Postgres restarts, holders are still coming back for their locks.
    query = text(
        "SELECT now() - pg_postmaster_start_time() < interval '10 seconds' OR EXISTS ("
        " SELECT FROM pg_locks WHERE locktype = 'advisory' AND granted"
        " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        " AND (classid::bigint << 32) + objid::bigint = :key)"
    )
    return bool(session.scalar(query, {"key": _number(name)}))


def step_lock(key: str) -> str:
    """Whoever holds it is the only one making that step."""
    return f"step {key}"


def study_lock(name: str) -> str:
    """Held for as long as any process is running a study of this name."""
    return f"study {name}"


COLLECTING = "gc"
"""Held by `mixlab gc` while it removes, and by a study while it records what it needs."""
