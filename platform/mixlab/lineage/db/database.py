"""Opens transactions on the lineage database, SQLite or Postgres, and migrates it if needed.

On both databases, only one transaction writes at a time. Nearly all are short, and serializing them
makes migrations atomic and every read-then-write safe.
"""

import re
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from pydantic_core import to_json
from sqlalchemy import URL, Engine, exc, inspect, make_url, text
from sqlalchemy.orm import Session

from mixlab.environment import home
from mixlab.errors import DiskFullError, InputError, MixlabError, UnavailableError
from mixlab.lineage.db.lock_wait import BUSY_SECONDS, LockHolder, LockWait
from mixlab.lineage.db.sqlite import lock_sqlite, sqlite_engine, sqlite_failure
from mixlab.lineage.db.tables import HEAD
from mixlab.redaction import redact
from mixlab.retry import retry_seconds
from mixlab.variables import variables

T = TypeVar("T")

BATCH = 500
_WRITE_LOCK = 0x6D69786C6162  # Postgres's advisory lock for writers: "mixlab"
_PERMANENT_CAUSE = re.compile(
    r"password|does not exist|pg_hba|permission denied|certificate verify|invalid (\w+ )?value"
)
# These SQLSTATEs mean a lost connection, a shutdown, too many clients, a lock timeout and a
# demoted primary.
_TRANSIENT_STATES = ("08", "57", "53300", "55P03", "25006")
_SEVERAL_HOSTS = re.compile(r"(\w[\w+]*://(?:.*@)?)([^/?@]*,[^/?@]*)((?:[/?][^@]*)?)")
_SAME_OUTAGE_SECONDS = 60
_IN_USE = ContextVar[URL | None]("database in use", default=None)

_outages: dict[tuple[URL, bool], tuple[float, float]] = {}
"""When a database's reads, or its writes, first and last failed since the last success."""


def check_password(address: str, setting: str) -> None:
    """Refuse an address whose password has an `@`, since the rest would be taken for the host."""
    if match := re.match(r"[\w+]+://[^:/]*:[^@]*@(.*)", address, re.DOTALL):
        before_options = re.sub(r"/[^?@]*\?\w+=.*", "", match[1])
        if "@" in before_options:
            raise InputError(f"{setting} has an @ in its password. Write it there as %40.")


def _parse(address: str) -> URL:
    """Parse an address, turning libpq's `a:5432,b:5432` into `?host=a,b&port=5432,5432`."""
    if not (match := _SEVERAL_HOSTS.fullmatch(address)):
        return make_url(address)
    places = [make_url(f"postgresql://{place}") for place in match[2].split(",")]
    hosts = ",".join(place.host or "" for place in places)
    ports = ",".join(str(place.port or 5432) for place in places)
    return make_url(match[1] + match[3]).update_query_dict({"host": hosts, "port": ports})


def sqlite_url(folder: Path) -> URL:
    return URL.create("sqlite", database=str(folder / "lineage.db"))


@contextmanager
def use_database(url: URL) -> Iterator[None]:
    """Put this database in place of the environment's, in this thread, until the block ends."""
    token = _IN_USE.set(url)
    try:
        yield
    finally:
        _IN_USE.reset(token)


def database_url(given: str | None = None) -> URL:
    """Parse an address, by default MIXLAB_DATABASE_URL. An empty one means the home's SQLite."""
    named = "MIXLAB_DATABASE_URL" if given is None else "The database's address"
    if given is None and (chosen := _IN_USE.get()):
        return chosen
    if not (given := variables().database_url if given is None else given.strip()):
        return sqlite_url(home())
    check_password(given, named)
    try:
        url = _parse(given)
    except (exc.ArgumentError, ValueError):
        url = URL.create("unknown")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database:
        return url
    raise InputError(
        f"{named} must look like postgresql://USER:PASSWORD@HOST:5432/DATABASE. "
        "Correct it, or leave it out to use SQLite."
    )


def database_name(url: URL | None = None) -> str:
    """Return the database's address for messages, without its password."""
    url = url or database_url()
    if not is_shared(url):
        return str(url.database)
    places = {name: url.query[name] for name in ("host", "port") if name in url.query}
    return unquote(url.set(drivername="postgresql", query=places).render_as_string())


def is_shared(url: URL | None = None) -> bool:
    """Return whether the database is Postgres, which several machines may use."""
    return (url or database_url()).get_backend_name() == "postgresql"


def _postgres_failure(url: URL, error: exc.DBAPIError) -> MixlabError:
    lines = redact(str(error.orig)).splitlines() or [""]
    # With several hosts there is a line for each, and the one that answered matters most.
    permanent = next(filter(_PERMANENT_CAUSE.search, lines), None)
    cause = (permanent or lines[0]).strip("- .")
    message = f"The lineage database {database_name(url)} failed: {cause}."
    if (state := getattr(error.orig, "sqlstate", None)) == "53100":
        return DiskFullError(f"{message} Its server's disk is full. Make room, and run it again.")
    # An error without a SQLSTATE means that the server did not answer.
    lost = error.connection_invalidated or isinstance(error, exc.OperationalError)
    if lost and (state or "08").startswith(_TRANSIENT_STATES) and not permanent:
        return UnavailableError(f"{message} Check that Postgres is up and takes writes.")
    if "password authentication" in cause:
        return MixlabError(f"{message} In an address, write a password's % as %25 and @ as %40.")
    return MixlabError(message)


@contextmanager
def translate_errors(url: URL) -> Iterator[None]:
    """Turn database failures into plain messages. Transient ones become UnavailableError."""
    try:
        yield
    except exc.TimeoutError:
        raise UnavailableError(
            f"Every connection to the lineage database {database_name(url)} is busy. "
            "Check that Postgres is up."
        ) from None
    except exc.DBAPIError as error:
        if isinstance(error.orig, sqlite3.Error) == is_shared(url):
            raise  # It comes from another database, whose transaction encloses this one.
        raise (_postgres_failure if is_shared(url) else sqlite_failure)(url, error) from None


@contextmanager
def _time_outage(url: URL, write: bool) -> Iterator[None]:
    """Set how long the outage has lasted on each UnavailableError. Reads are timed separately."""
    began, kinds = time.monotonic(), {(url, False), (url, write)}
    try:
        yield
    except UnavailableError as error:
        now, known = time.monotonic(), filter(None, map(_outages.get, kinds))
        ongoing = (first for first, last in known if began - last < _SAME_OUTAGE_SECONDS)
        _outages[url, write] = (first := min(ongoing, default=now), now)
        error.seconds_away = now - first
        raise
    for kind in kinds:
        _outages.pop(kind, None)


@contextmanager
def transaction(
    *, write: bool = True, url: URL | None = None, wait: float = BUSY_SECONDS
) -> Iterator[Session]:
    """Yield a session, and commit it at the end.

    A read-only transaction sees one snapshot, and on Postgres it waits for no writer. A writing one
    raises UnavailableError after waiting `wait` seconds behind any single other writer.
    """
    url = url or database_url()
    with (
        _time_outage(url, write),
        translate_errors(url),
        Session(engine(url), expire_on_commit=False) as session,
    ):
        _begin(session, url, write, wait)
        if not _is_current(session):
            session.rollback()
            # Another process's migration may take long.
            _begin(session, url, write=True, wait=retry_seconds())
            _migrate(session)
            session.commit()
            _begin(session, url, write, wait)
        yield session
        session.commit()


def _begin(session: Session, url: URL, write: bool, wait: float) -> None:
    if write:
        waiting = LockWait(f"the turn to write to {database_name(url)}", wait)
        while holder := (_lock_postgres if is_shared(url) else lock_sqlite)(session):
            waiting.note(holder)
    elif is_shared(url):
        session.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"))
    else:
        session.execute(text("BEGIN"))


def _lock_postgres(session: Session) -> LockHolder | None:
    """Take the writers' lock and return None, or return its holder after a few seconds."""
    from mixlab.lineage.db.postgres import LOCK_TIMEOUT, advisory_holder

    try:
        session.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _WRITE_LOCK})
    except exc.OperationalError as error:
        if getattr(error.orig, "sqlstate", None) != LOCK_TIMEOUT:
            raise
        session.rollback()
        holder = advisory_holder(session.connection(), _WRITE_LOCK)
        session.rollback()
        return holder
    return None


def in_batches(values: Iterable[T]) -> Iterator[list[T]]:
    """Split the values into lists that are short enough for one `IN` clause or `INSERT`."""
    rest = iter(values)
    while batch := list(islice(rest, BATCH)):
        yield batch


def _as_json(value: object) -> str:
    return to_json(value, inf_nan_mode="null").decode()  # Postgres refuses NaN


@cache
def engine(url: URL) -> Engine:
    if not is_shared(url):
        return sqlite_engine(url, json_serializer=_as_json)
    from mixlab.lineage.db.postgres import postgres_engine

    return postgres_engine(url, json_serializer=_as_json)


def _is_current(session: Session) -> bool:
    """Return whether the schema is up to date. Refuse a newer one, or another program's."""
    if not inspect(session.connection()).has_table("alembic_version"):
        return False
    found = session.scalar(text("SELECT version_num FROM alembic_version"))
    if found and not re.fullmatch(r"\d{4}", found):
        raise MixlabError(
            f"{database_name(session.get_bind().engine.url)} belongs to another program, perhaps "
            "MLflow or Prefect. Give mixlab a database of its own."
        )
    if found and found > HEAD:
        raise MixlabError("The lineage database belongs to a newer mixlab. Upgrade to open it.")
    return bool(found == HEAD)


def _migrate(session: Session) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": session.connection()})
    config.set_main_option("script_location", "mixlab:_alembic")
    command.upgrade(config, "head")
