"""Opens the lineage database, and brings it up to date first."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect, text
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session

from mixlab.environment import home
from mixlab.errors import MixlabError

HEAD = "0001"
"""The newest migration. Knowing it spares every command the import of Alembic."""


@contextmanager
def transaction() -> Iterator[Session]:
    path = home() / "lineage.db"
    try:
        with Session(_engine(path), expire_on_commit=False) as session, session.begin():
            _migrate(session.connection())
            yield session
    except DatabaseError as error:
        raise MixlabError(f"The lineage database {path} failed: {error.orig}.") from error


@cache
def _engine(path: Path) -> Engine:
    path.parent.mkdir(parents=True, exist_ok=True)
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        poolclass=NullPool,
        connect_args={"timeout": 120, "isolation_level": None},
    )

    @event.listens_for(engine, "connect")
    def check_references(connection: Any, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    # Taking the write lock at once makes migrations atomic, and read-then-write safe.
    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    return engine


def _migrate(connection: Connection) -> None:
    if inspect(connection).has_table("alembic_version"):
        found = connection.scalar(text("SELECT version_num FROM alembic_version"))
        if found == HEAD:
            return
        if found and found > HEAD:
            raise MixlabError("The lineage database belongs to a newer mixlab. Upgrade to open it.")
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "mixlab:_alembic")
    command.upgrade(config, "head")
