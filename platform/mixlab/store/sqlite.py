"""SQLite files in the home: opening lineage, and telling a full disk or damage for what it is."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import URL, Engine, NullPool, create_engine, event

from mixlab.store.waiting import BUSY_SECONDS, Holder

DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def error_code(error: BaseException | None) -> int:
    """SQLite's primary result code, or 0 for any other error."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def sqlite_engine(url: URL, **settings: Any) -> Engine:
    Path(str(url.database)).parent.mkdir(parents=True, exist_ok=True)
    options = {"timeout": BUSY_SECONDS, "isolation_level": None}
    made = create_engine(url, poolclass=NullPool, connect_args=options, **settings)

    @event.listens_for(made, "connect")
    def prepare(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    return made


def sqlite_writer(path: Path) -> Holder:
    """Who is writing, where the system tells. Each commit changes the file's time."""
    stat = path.stat()
    turn = str(stat.st_mtime_ns)
    with suppress(OSError, psutil.Error):
        for line in Path("/proc/locks").read_text().splitlines():
            *_, access, pid, file, _, _ = line.split()
            if access == "WRITE" and file.endswith(f":{stat.st_ino}"):
                return Holder(f"process {pid} ({psutil.Process(int(pid)).name()})", turn)
    return Holder(turn=turn)


def find_damage(path: Path) -> str | None:
    """What is wrong with the file, if anything. It reads every page."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as opened:
            (found,) = opened.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        return str(error) if error_code(error) in DAMAGE else None
    return None if found == "ok" else str(found).splitlines()[-1]
