"""Memoize slow results, above all file digests, in a SQLite file that is safe to delete."""

import json
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from mixlab.environment import home
from mixlab.files import file_digest, file_lock, json_digest
from mixlab.retry import announce_if_slow
from mixlab.storage.ranges import map_reads

T = TypeVar("T")

# A file changed more recently than this could change again within the same timestamp.
SETTLED_NS = 2 * 10**9
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _use_table(work: Callable[[sqlite3.Connection], T]) -> T | None:
    """Run `work` on the table. Return None if the file is unusable, and delete it if damaged."""
    path = home() / "cache" / "memo.db"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(path, timeout=5)) as table, table:
                table.execute("CREATE TABLE IF NOT EXISTS memo (key TEXT PRIMARY KEY, value TEXT)")
                return work(table)
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
                path.unlink()
    return None


def _load(keys: Sequence[str]) -> list[Any]:
    def read(table: sqlite3.Connection, key: str) -> Any:
        row = table.execute("SELECT value FROM memo WHERE key = ?", [key]).fetchone()
        with suppress(ValueError, TypeError):  # A damaged value is computed again and replaced.
            return row and json.loads(row[0])
        return None

    return _use_table(lambda table: [read(table, key) for key in keys]) or [None] * len(keys)


def _store(values: dict[str, Any]) -> None:
    if rows := [(key, json.dumps(value)) for key, value in values.items()]:
        _use_table(lambda table: table.executemany("REPLACE INTO memo VALUES (?, ?)", rows))


def memoized(key: str, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, stored as JSON under a key that must cover all that it depends on."""
    if (value := _load([key])[0]) is None:
        _store({key: (value := compute())})
    return value


@contextmanager
def memo_lock(key: str) -> Iterator[None]:
    """Hold a lock on a key, so that one process computes a result and the others find it stored.

    All keys share 256 locks, so a process must not hold two at once.
    """
    path = home() / "cache" / "memo.locks" / json_digest(key)[:2]
    message = f"Waiting for another process that is reading the same files (it holds {path})."
    with ExitStack() as held:
        with suppress(OSError):  # On a full disk, each process does the work.
            held.enter_context(file_lock(path, announce_if_slow(message)))
        yield


def memoized_once(key: str, compute: Callable[[], Any]) -> Any:
    """Act like `memoized`, but make other processes wait while the first computes the value."""
    if (value := _load([key])[0]) is not None:
        return value
    with memo_lock(key):
        return memoized(key, compute)


def file_stamp(path: Path) -> list[int]:
    """Return a file's size, inode, mtime and ctime."""
    stat = path.stat()
    return [stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]


def file_digests(paths: Sequence[Path]) -> list[str]:
    """Return each file's SHA-256, which is computed again only if its `file_stamp` has changed."""
    settled = time.time_ns() - SETTLED_NS
    keys, stamps = [ascii(str(path)) for path in paths], [file_stamp(path) for path in paths]
    # Fresh files are never in the table, and opening it takes longer than hashing a small one.
    may_be_known = any(stamp[-1] < settled for stamp in stamps)
    known: list[Any] = _load(keys) if may_be_known else [None] * len(keys)
    stale = [i for i, entry in enumerate(known) if not entry or entry[0] != stamps[i]]
    for i, digest in zip(stale, map_reads(file_digest, [paths[i] for i in stale]), strict=True):
        known[i] = [stamps[i], digest]
    _store({keys[i]: known[i] for i in stale if stamps[i][-1] < settled})
    return [digest for _, digest in known]
