"""Opens MLflow's client with a time limit on every call, and keeps the home's database current.

MLflow limits its HTTP requests only. On a database it would wait for ever, so each call runs on
a thread that is left behind if no answer comes.
"""

import os
import sqlite3
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from sqlalchemy import NullPool, create_engine, inspect

from mixlab.environment import guard_database_creation, home
from mixlab.errors import MixlabError
from mixlab.lineage.db.database import check_password
from mixlab.lineage.db.sqlite import check_integrity
from mixlab.retry import call_with_timeout
from mixlab.variables import variables

if TYPE_CHECKING:
    from mlflow import MlflowClient

T = TypeVar("T")

DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
MIGRATION_SECONDS = 600


def local_database() -> Path:
    return home() / "mlflow" / "mlflow.db"


def local_mlflow() -> str:
    return f"sqlite:///{local_database()}"


def _call_seconds() -> float:
    """As long as an HTTP request and its one retry may take."""
    return 2 * variables().mlflow_timeout


def _call_within(seconds: float, call: Callable[[], T]) -> T:
    """MLflow's own errors do not say that a file is damaged, or which."""

    def checked() -> T:
        try:
            return call()
        except Exception:
            if not os.environ.get("MLFLOW_TRACKING_URI"):
                check_integrity(local_database())
            raise

    return call_with_timeout(seconds, checked, "MLflow")


class _TimeLimitedClient:
    def __init__(self, client: "MlflowClient") -> None:
        self._client = client

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._client, name)
        return lambda *args, **kwargs: _call_within(
            _call_seconds(), lambda: method(*args, **kwargs)
        )


def open_client() -> "MlflowClient":
    """To `MLFLOW_TRACKING_URI`, or else to the home's own database."""
    from mlflow import MlflowClient

    def open_local() -> MlflowClient:
        with guard_database_creation(local_database().parent):
            return open_local_client()

    if address := os.environ.get("MLFLOW_TRACKING_URI"):
        if address.startswith(DATABASES):
            check_password(address, "MLFLOW_TRACKING_URI")
            _call_within(_call_seconds(), lambda: _probe(address))
        client = _call_within(MIGRATION_SECONDS, lambda: MlflowClient(address))
    else:
        client = _call_within(MIGRATION_SECONDS, open_local)
    return cast("MlflowClient", _TimeLimitedClient(client))


def _probe(address: str) -> None:
    """Opening a database may take minutes, to make its tables. One that is away fails here."""
    engine = create_engine(address, poolclass=NullPool)
    if engine.name != "sqlite" or Path(engine.url.database or "").is_file():
        inspect(engine).get_table_names()


def open_local_client() -> "MlflowClient":
    """Upgrades a database that an older MLflow made. Call it within `guard_database_creation`."""
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    try:
        return MlflowClient(local_mlflow())
    except MlflowException as error:
        if "out-of-date database schema" not in str(error):
            raise
    _upgrade(local_database())
    return MlflowClient(local_mlflow())


def _upgrade(database: Path) -> None:
    """Migrates a copy, since MLflow's migrations are no transaction and may be cut short."""
    copy = database.with_suffix(".upgrading")
    command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", f"sqlite:///{copy}"]
    try:
        _copy_database(database, copy)
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=MIGRATION_SECONDS, check=False
        )
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2].rstrip(".")
            raise MixlabError(
                f"{database} is from another version of MLflow, and could not be upgraded: "
                f"{cause}. Install that version again, or move the folder away to start afresh."
            )
        _copy_database(copy, database)
    finally:
        copy.unlink(missing_ok=True)


def _copy_database(source: Path, target: Path) -> None:
    """In one transaction, which other processes that have the target open see as any other."""
    with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
        reader.backup(writer)
