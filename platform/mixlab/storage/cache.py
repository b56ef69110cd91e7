"""This machine's copies of stored folders, kept within MIXLAB_CACHE_GB.

The least recently used go first. A folder that any process is using stays, so the cache
passes its limit only while running steps need more than that at once.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mixlab.environment import home, number_setting
from mixlab.files import json_digest
from mixlab.storage.folder import Folder


def _root() -> Path:
    return home() / "cache" / "artifacts"


def place_of(address: str) -> Path:
    return _root() / json_digest(address)[:24]


@contextmanager
def _held(folder: Path, how: int) -> Iterator[None]:
    """Raises FileNotFoundError if the folder was dropped before the lock came."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise FileNotFoundError(folder)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def using(address: str) -> Iterator[Path]:
    """The folder for an address, which nothing evicts until the block ends."""
    folder, used = place_of(address), False
    try:
        while not used:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with _held(folder, fcntl.LOCK_SH):
                    used = True
                    os.utime(folder)
                    yield folder
            except FileNotFoundError:
                if used:
                    raise
    finally:
        make_room()


def drop(folder: Path) -> bool:
    with suppress(BlockingIOError, FileNotFoundError), _held(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(folder)
        return True
    return False


def make_room(coming: int = 0) -> None:
    entries = []
    for folder in _root().iterdir():
        with suppress(FileNotFoundError):
            size = sum(entry.size for entry in Folder(folder).listing("").values())
            entries.append((folder.stat().st_mtime_ns, size, folder))
    limit = number_setting("MIXLAB_CACHE_GB", 50) * 10**9
    excess = coming + sum(size for _, size, _ in entries) - limit
    for _, size, folder in sorted(entries):
        if excess > 0 and drop(folder):
            excess -= size
