"""Opens, locks and copies SQLite files, and diagnoses one that is locked or damaged."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import URL, Engine, NullPool, create_engine, event, exc, text
from sqlalchemy.orm import Session

from mixlab.environment import home, writable_home
from mixlab.errors import DiskFullError, MixlabError, UnavailableError
from mixlab.lineage.db.lock_wait import BUSY_SECONDS, LockHolder
from mixlab.retry import SILENT_SECONDS
from mixlab.storage.folder import is_full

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
    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message)
        self.remedy = remedy


def _damaged(path: Path, cause: str) -> DamagedDatabaseError:
    remedy = _REMEDIES.get(path.name, _LINEAGE_REMEDY)
    return DamagedDatabaseError(f"The database {path} is damaged ({cause}). {remedy}", remedy)


def error_code(error: BaseException | None) -> int:
    """Return SQLite's primary result code, or 0 for any other error."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def sqlite_failure(url: URL, error: exc.DBAPIError) -> MixlabError:
    code, cause, path = error_code(error.orig), str(error.orig), Path(str(url.database))
    if code in DAMAGE:
        return _damaged(path, cause)
    cannot_write = code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
    if code == sqlite3.SQLITE_FULL or (cannot_write and is_full(path)):
        return DiskFullError.at(path)
    message = f"The lineage database {path} failed: {cause}."
    if code == sqlite3.SQLITE_BUSY:
        return UnavailableError(f"{message} Resume or end any suspended process that uses it.")
    if cannot_write or code == sqlite3.SQLITE_READONLY:
        if path.parent == home():
            writable_home()
        return MixlabError(f"{message} Check that it and its folder can be written.")
    return MixlabError(message)


def sqlite_engine(url: URL, **settings: Any) -> Engine:
    Path(str(url.database)).parent.mkdir(parents=True, exist_ok=True)
    options = {"timeout": BUSY_SECONDS, "isolation_level": None}
    made = create_engine(url, poolclass=NullPool, connect_args=options, **settings)

    @event.listens_for(made, "connect")
    def prepare(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    return made


def lock_sqlite(session: Session) -> LockHolder | None:
    """Take the writers' lock and return None, or return its holder after a few seconds."""
    session.execute(text(f"PRAGMA busy_timeout = {SILENT_SECONDS * 1000}"))
    try:
        session.execute(text("BEGIN IMMEDIATE"))
    except exc.OperationalError as error:
        if error_code(error.orig) != sqlite3.SQLITE_BUSY:
            raise
        return _writer(Path(str(session.get_bind().engine.url.database)))
    session.execute(text(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}"))
    return None


def _writer(path: Path) -> LockHolder:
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
        raise _damaged(path, found.splitlines()[-1])


def copy_database(source: Path, target: Path) -> None:
    """Copy a SQLite database in one transaction, which is safe while either file is in use."""
    reader = sqlite3.connect(f"{source.absolute().as_uri()}?mode=ro", uri=True)
    with closing(reader), closing(sqlite3.connect(target)) as writer:
        reader.backup(writer)
