"""Reach MLflow: open a client whose calls have a time limit, and build links to its UI.

MLflow limits only its HTTP requests, and would wait for ever on a database. Each call therefore
runs on a thread, which is abandoned if no answer comes.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast
from urllib.parse import quote, urlencode

from sqlalchemy import NullPool, create_engine, inspect

from mixlab.environment import guard_database_creation, home
from mixlab.errors import MixlabError
from mixlab.lineage.db.database import check_password
from mixlab.lineage.db.sqlite import check_integrity, copy_database
from mixlab.redaction import without_credentials
from mixlab.retry import call_with_timeout
from mixlab.variables import variables

if TYPE_CHECKING:
    from mlflow import MlflowClient

T = TypeVar("T")

DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
MIGRATION_SECONDS = 600
MAX_COMPARED = 50  # More runs would not fit in a link.


def local_database() -> Path:
    return home() / "mlflow" / "mlflow.db"


def local_mlflow() -> str:
    return f"sqlite:///{local_database()}"


def uses_local_database() -> bool:
    return os.environ.get("MLFLOW_TRACKING_URI") in (None, "", local_mlflow())


def uses_database() -> bool:
    """Return whether mixlab writes to MLflow's database itself, and not through a server."""
    return (os.environ.get("MLFLOW_TRACKING_URI") or "sqlite").startswith(DATABASES)


def _call_seconds() -> float:
    """Return the time limit of a call, which covers an HTTP request and its one retry."""
    return 2 * variables().mlflow_timeout


def _call_within(seconds: float, call: Callable[[], T]) -> T:
    """Call with a time limit. If the local database is damaged, name it, as MLflow does not."""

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
        method: Callable[..., Any] = getattr(self._client, name)
        if name == "log_model_artifact":  # An upload takes as long as its file needs.
            return method
        return lambda *args, **kwargs: _call_within(
            _call_seconds(), lambda: method(*args, **kwargs)
        )


def open_client() -> "MlflowClient":
    """Return a client for `MLFLOW_TRACKING_URI`, or else for the home's own database."""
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
    """Fail quickly if the database is down. Opening it has a limit of minutes, for migrations."""
    engine = create_engine(address, poolclass=NullPool)
    if engine.name != "sqlite" or Path(engine.url.database or "").is_file():
        inspect(engine).get_table_names()


def open_local_client() -> "MlflowClient":
    """Return a client for the home's database, after upgrading one that an older MLflow made.

    The caller must be inside `guard_database_creation`.
    """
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
    """Upgrade the database by way of a copy, since MLflow's migrations are not atomic."""
    copy = database.with_suffix(".upgrading")
    command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", f"sqlite:///{copy}"]
    try:
        copy_database(database, copy)
        done = subprocess.run(command, capture_output=True, text=True, timeout=MIGRATION_SECONDS)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2].rstrip(".")
            raise MixlabError(
                f"{database} is from another version of MLflow, and could not be upgraded: "
                f"{cause}. Install that version again, or move the folder away to start afresh."
            )
        copy_database(copy, database)
    finally:
        copy.unlink(missing_ok=True)


def mlflow_ui() -> str | None:
    address = variables().mlflow_ui_url or os.environ.get("MLFLOW_TRACKING_URI", "")
    return without_credentials(address) if address.startswith("http") else None


def _query(**values: object) -> str:
    """Return a query string with JSON values, as MLflow's comparison pages expect."""
    encoded = {name: json.dumps(value, separators=(",", ":")) for name, value in values.items()}
    return urlencode(encoded, quote_via=quote)


def revision_links(
    experiment: str, study_id: str, arms: Sequence[str], curves: Sequence[str], report: str | None
) -> dict[str, str]:
    """Return the links by title. `arms`, `curves` and `report` are ids of MLflow runs."""
    if (ui := mlflow_ui()) is None:
        return {}
    runs = f"{ui}/#/experiments/{experiment}/runs"
    own = quote(f"tags.`mixlab.study_id` = '{study_id}'")
    links = {"Runs in MLflow": f"{runs}?searchFilter={own}"}
    if len(arms) > 1:
        query = _query(runs=arms[:MAX_COMPARED], experiments=[experiment])
        links["Compare the arms"] = f"{ui}/#/compare-runs?{query}"
    if curves:
        query = _query(
            runs=curves[:MAX_COMPARED],
            experiments=[experiment],
            metric="loss",
            plot_metric_keys=["loss"],
        )
        links["Loss curves"] = f"{ui}/#/metric?{query}&x_axis=step"
    if report:
        links["Report"] = f"{runs}/{report}/artifacts/report.html"
    return links
