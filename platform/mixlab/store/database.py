"""Opens the lineage database, SQLite or Postgres, and brings it up to date first.

On both, transactions that write take turns. They are all short, and it makes migrations atomic
and every read-then-write safe.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from pydantic_core import to_json
from sqlalchemy import URL, Engine, NullPool, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from mixlab.environment import home
from mixlab.errors import InputError, MixlabError, UnavailableError
from mixlab.redaction import redact
from mixlab.store.tables import HEAD

_WRITING = 0x6D69786C6162  # Postgres's advisory lock for writers: "mixlab"
_LASTING = re.compile("password|does not exist|pg_hba|permission denied")
# A machine that dies must not hold its locks, or keep us waiting, for TCP's two hours.
_KEEP_ALIVE = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 4}


def database_url(given: str | None = None) -> URL:
    """Parses an address, by default MIXLAB_DATABASE_URL. An empty one means the home's SQLite."""
    named = "MIXLAB_DATABASE_URL" if given is None else "The database's address"
    if not (given := (os.environ.get(named, "") if given is None else given).strip()):
        return URL.create("sqlite", database=str(home() / "lineage.db"))
    try:
        url = make_url(given)
    except (ArgumentError, ValueError):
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
    """Where lineage is, free of passwords."""
    url = url or database_url()
    if not is_shared(url):
        return str(url.database)
    return url.set(drivername="postgresql", query={}).render_as_string()


def is_shared(url: URL | None = None) -> bool:
    return (url or database_url()).get_backend_name() == "postgresql"


@contextmanager
def explained(url: URL | None = None) -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        cause = redact(str(error.orig).partition("\n")[0].rstrip("."))
        message = f"The lineage database {database_name(url)} failed: {cause}."
        # No state at all means no answer. Classes 08 and 57 are lost connections and shutdowns.
        state = getattr(error.orig, "sqlstate", "local") or "08"
        lost = error.connection_invalidated or type(error).__name__ == "OperationalError"
        if lost and state[:2] in ("08", "57") and not _LASTING.search(cause):
            raise UnavailableError(f"{message} Check that it is up.") from None
        raise MixlabError(message) from None


@contextmanager
def transaction(*, write: bool = True, url: URL | None = None) -> Iterator[Session]:
    """One that only reads sees a single moment, and waits for no writer on Postgres."""
    url = url or database_url()
    with explained(url), Session(engine(url), expire_on_commit=False) as session:
        _begin(session, write)
        if not _is_current(session):
            session.rollback()
            _begin(session, write=True)
            _migrate(session)
            session.commit()
            _begin(session, write)
        yield session
        session.commit()


def _begin(session: Session, write: bool) -> None:
    if not is_shared(session.get_bind().engine.url):
        session.execute(text("BEGIN IMMEDIATE" if write else "BEGIN"))
    elif write:
        session.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _WRITING})
    else:
        session.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"))


def _as_json(value: object) -> str:
    return to_json(value, inf_nan_mode="null").decode()  # Postgres refuses NaN


@cache
def engine(url: URL) -> Engine:
    if url.get_backend_name() == "postgresql":
        options = {"connect_timeout": 5, "client_encoding": "utf8", **_KEEP_ALIVE}
        made = create_engine(
            url, pool_pre_ping=True, max_overflow=15, connect_args=options, json_serializer=_as_json
        )
        settings = [f"SET tcp_{name} = {value}" for name, value in _KEEP_ALIVE.items()]
    else:
        Path(str(url.database)).parent.mkdir(parents=True, exist_ok=True)
        options = {"timeout": 120, "isolation_level": None}
        made = create_engine(
            url, poolclass=NullPool, connect_args=options, json_serializer=_as_json
        )
        settings = ["PRAGMA foreign_keys = ON"]

    @event.listens_for(made, "connect")
    def prepare(connection: Any, _: object) -> None:
        for setting in settings:
            connection.execute(setting)
        connection.commit()

    return made


def _is_current(session: Session) -> bool:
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
