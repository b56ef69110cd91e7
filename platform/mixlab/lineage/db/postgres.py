"""Opens Postgres connections that detect a hung server instead of waiting for it forever.

libpq limits only the time to connect, and TCP notices only a dead machine, because the kernel of a
suspended server still acknowledges every packet. A fixed timeout would end long statements that are
healthy. So when a statement is silent, a second connection asks the server whether it is still
working on it.
"""

import os
import time
from contextlib import closing, suppress
from typing import Any

import psycopg
from psycopg.abc import PQGen
from sqlalchemy import URL, Connection, Engine, create_engine, event, text
from sqlalchemy.engine import ExceptionContext

from mixlab.lineage.db.lock_wait import BUSY_SECONDS, LockHolder, process_name

CONNECT_SECONDS = 5
LOCK_SECONDS = 3
SILENCE_SECONDS = 4  # more than LOCK_SECONDS, so a backend that still waits for a lock is stuck
STATEMENT_SECONDS = 3600
_GRACE_SECONDS = 2  # for an answer that was on its way while we asked
READ_ONLY = "25006"
LOCK_TIMEOUT = "55P03"

# A machine that dies must not hold its locks, or keep us waiting, for TCP's two hours.
_KEEP_ALIVE = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 4}
_SESSION = "; ".join(
    [
        "SELECT pg_backend_pid()",  # Behind a pooler, libpq knows only a made-up pid.
        f"SET lock_timeout = '{LOCK_SECONDS}s'",
        *(f"SET tcp_{name} = {value}" for name, value in _KEEP_ALIVE.items()),
    ]
)
_IS_WORKING = (
    "SELECT FROM pg_stat_activity WHERE pid = %s"
    " AND state NOT LIKE 'idle%%' AND wait_event_type IS DISTINCT FROM 'Lock'"
)
ADVISORY_LOCK = (
    "locktype = 'advisory' AND granted AND (classid::bigint << 32) + objid::bigint = :key"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)
"""The condition that finds the holders of the lock `:key` in pg_locks."""


class WatchedConnection(psycopg.Connection[Any]):
    options: dict[str, Any]
    backend: int | None = None
    outlasts_outage = False
    """Whether to keep waiting while no server answers, since closing would release session locks.
    """

    def wait(self, gen: PQGen[Any], *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._watch(gen), *args, **kwargs)

    def _watch(self, exchange: PQGen[Any]) -> PQGen[Any]:
        """Pass on psycopg's exchange with the server, and end it if the server is stuck.

        psycopg resumes this generator ten times a second, saying whether the socket is ready.
        """
        heard = asked = time.monotonic()
        stuck = False
        try:
            wanted = next(exchange)
            while True:
                ready, now = (yield wanted), time.monotonic()
                if ready:
                    heard, asked, stuck = now, now, False
                elif stuck and now - asked > _GRACE_SECONDS:
                    self.pgconn.finish()
                    raise psycopg.OperationalError("the server does not answer")
                elif not stuck and now - asked > SILENCE_SECONDS:
                    stuck = now - heard > STATEMENT_SECONDS or not self._is_working()
                    asked = time.monotonic()
                wanted = exchange.send(ready)
        except StopIteration as end:
            return end.value

    def _is_working(self) -> bool:
        if self.backend is None:  # This is the connection's first statement.
            return False
        with (
            suppress(psycopg.Error),
            closing(WatchedConnection.connect(**self.options, autocommit=True)) as other,
        ):
            return other.execute(_IS_WORKING, [self.backend]).rowcount > 0
        return self.outlasts_outage


def postgres_engine(url: URL, **settings: Any) -> Engine:
    """Create the engine. Options in the address and libpq's variables override our defaults."""
    made = create_engine(
        url, pool_pre_ping=True, max_overflow=15, pool_timeout=BUSY_SECONDS, **settings
    )

    @event.listens_for(made, "do_connect")
    def connect(_dialect: object, _record: object, _: object, given: Any) -> WatchedConnection:
        defaults = {
            "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT") or CONNECT_SECONDS,
            "fallback_application_name": process_name(),
            **_KEEP_ALIVE,
        }
        if "," in given.get("host", ""):  # Find the primary among several hosts.
            defaults["target_session_attrs"] = os.environ.get("PGTARGETSESSIONATTRS", "read-write")
        options = defaults | given | {"client_encoding": "utf8"}
        connection = WatchedConnection.connect(**options)
        connection.options = options
        (connection.backend,) = next(connection.execute(_SESSION))
        connection.commit()
        return connection

    @event.listens_for(made, "handle_error")
    def leave_demoted_primary(context: ExceptionContext) -> None:
        if getattr(context.original_exception, "sqlstate", None) == READ_ONLY:
            context.is_disconnect = True

    return made


def advisory_holder(connection: Connection, key: int) -> LockHolder:
    """Return the process that holds an advisory lock."""
    query = (
        "SELECT application_name, pid, virtualtransaction FROM pg_locks"
        f" JOIN pg_stat_activity USING (pid) WHERE {ADVISORY_LOCK}"
    )
    if found := connection.execute(text(query), {"key": key}).first():
        name, backend, turn = found
        return LockHolder(name or f"Postgres's backend {backend}", turn)
    return LockHolder()
