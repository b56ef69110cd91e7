"""Opens the SQLite lineage database, and diagnoses a locked or damaged SQLite file."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import URL, Engine, NullPool, create_engine, event

from mixlab.errors import MixlabError
from mixlab.lineage.db.lock_wait import BUSY_SECONDS, LockHolder

DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_SERVICE_REMEDY = "Stop `mixlab serve`, and restore its folder from a backup or move it away"
_REMEDIES = {
    "mlflow.db": f"{_SERVICE_REMEDY}: running a study fills MLflow in again.",
    "prefect.db": f"{_SERVICE_REMEDY}: schedules and flow runs are then gone, and studies stay.",
}
_LINEAGE_REMEDY = (
    "Restore it from a backup, or move it away: running a study records it again from its "
    "artifacts, without training."
)


class DamagedDatabaseError(MixlabError):
    remedy = ""

    @classmethod
    def at(cls, path: Path, cause: str) -> "DamagedDatabaseError":
        remedy = _REMEDIES.get(path.name, _LINEAGE_REMEDY)
        error = cls(f"The database {path} is damaged ({cause}). {remedy}")
        error.remedy = remedy
        return error


def error_code(error: BaseException | None) -> int:
    """Return SQLite's primary result code, or 0 for any other error."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def sqlite_engine(url: URL, **settings: Any) -> Engine:
    Path(str(url.database)).parent.mkdir(parents=True, exist_ok=True)
    options = {"timeout": BUSY_SECONDS, "isolation_level": None}
    made = create_engine(url, poolclass=NullPool, connect_args=options, **settings)

    @event.listens_for(made, "connect")
    def prepare(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    return made


def sqlite_writer(path: Path) -> LockHolder:
    """Return the process that is writing to the file, if the system can name it.

    Each commit changes the file's modification time, which therefore tells its writes apart.
    """
    stat = path.stat()
    turn = str(stat.st_mtime_ns)
    with suppress(OSError, psutil.Error):
        for line in Path("/proc/locks").read_text().splitlines():
            *_, access, pid, file, _, _ = line.split()
            if access == "WRITE" and file.endswith(f":{stat.st_ino}"):
                return LockHolder(f"process {pid} ({psutil.Process(int(pid)).name()})", turn)
    return LockHolder(turn=turn)


def check_integrity(path: Path) -> None:
    """Read every page, and raise DamagedDatabaseError if one is damaged. Ignore other errors."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as opened:
            (found,) = opened.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        found = str(error) if error_code(error) in DAMAGE else "ok"
    if found != "ok":
        raise DamagedDatabaseError.at(path, found.splitlines()[-1])
