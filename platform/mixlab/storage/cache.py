"""The local cache of folders from S3, with least-recently-used eviction at MIXLAB_CACHE_GB.

A folder that any process is using is never evicted, so the cache passes its limit only while
running steps need more whole files than that at once.

Processes share a running total. The cache is walked only when that total passes the limit, and is
then emptied to nine tenths of it, so the cost of a fetch does not grow with the cache.
"""

import fcntl
import os
import shutil
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from mixlab.environment import home, writable_home
from mixlab.files import json_digest
from mixlab.retry import announce_if_slow
from mixlab.variables import variables

_LOW_WATER = 0.9
_RECOUNT_SECONDS = 60
_RECORD = struct.Struct("<qd")


@dataclass
class _Usage:
    total: int
    full_until: float = 0
    """Until this time, folders in use are assumed to fill the cache, so a walk would free nothing.
    """

    @property
    def is_full(self) -> bool:
        return 0 < self.full_until - time.time() <= _RECOUNT_SECONDS


def _root() -> Path:
    return home() / "cache" / "artifacts"


def cache_folder(address: str) -> Path:
    return _root() / json_digest(address)[:24]


def limit() -> int:
    return int(variables().cache_gb * 10**9)


def _size(folder: Path) -> int:
    """Return the bytes under a folder, not counting the holes of sparse files."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                stat = Path(parent, name).stat()
                total += min(stat.st_size, stat.st_blocks * 512)
    return total


@contextmanager
def _usage() -> Iterator[_Usage]:
    _root().mkdir(parents=True, exist_ok=True)
    descriptor = os.open(_root().with_suffix(".usage"), os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with announce_if_slow(f"Waiting for another process that is tidying {_root()}."):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        record = os.pread(descriptor, _RECORD.size, 0)
        # A damaged total that is too large leads to a recount by itself.
        known = len(record) == _RECORD.size and _RECORD.unpack(record)[0] >= 0
        usage = _Usage(*_RECORD.unpack(record)) if known else _Usage(_size(_root()))
        yield usage
        with suppress(OSError):  # On a full disk, the next process counts again.
            os.pwrite(descriptor, _RECORD.pack(*astuple(usage)), 0)
    finally:
        os.close(descriptor)


@contextmanager
def _lock(folder: Path, how: int) -> Iterator[None]:
    """Lock a folder. Raise FileNotFoundError if it was evicted before the lock was granted."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise FileNotFoundError(folder)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def use_folder(address: str) -> Iterator[Path]:
    """Yield the cache's folder for an address, which is not evicted until the block ends."""
    writable_home()
    folder, used = cache_folder(address), False
    try:
        while not used:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with _lock(folder, fcntl.LOCK_SH):
                    used = True
                    os.utime(folder)
                    yield folder
            except FileNotFoundError:
                if used:
                    raise
    finally:
        with _usage() as usage:
            if usage.is_full:  # This folder is then the only one that may have become free.
                _drop(folder, usage)
            _evict(usage, 0, limit())


def _drop(folder: Path, usage: _Usage) -> None:
    with suppress(BlockingIOError, FileNotFoundError), _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        size = _size(folder)
        shutil.rmtree(folder)
        usage.total = max(0, usage.total - size)
        if usage.total <= limit() * _LOW_WATER:
            usage.full_until = 0


def drop(folder: Path) -> None:
    """Remove a folder from the cache, unless it is in use."""
    if folder.exists():
        with _usage() as usage:
            _drop(folder, usage)


def _evict(usage: _Usage, incoming: int, most: int) -> None:
    if usage.total + incoming <= most or usage.is_full:
        return
    entries = []
    for folder in _root().iterdir():
        with suppress(FileNotFoundError):
            entries.append((folder.stat().st_mtime_ns, _size(folder), folder))
    usage.total = sum(size for _, size, _ in entries)
    for _, _, folder in sorted(entries):
        if usage.total + incoming > most * _LOW_WATER:
            _drop(folder, usage)
    if usage.total > most * _LOW_WATER:
        usage.full_until = time.time() + _RECOUNT_SECONDS


def make_room(incoming: int) -> None:
    """Account for bytes that a step must have, evicting as much as possible to fit them."""
    with _usage() as usage:
        _evict(usage, incoming, limit())
        usage.total += incoming


def record(written: int) -> None:
    """Account for bytes that a step has already written into a folder that it is using."""
    with _usage() as usage:
        usage.total += written


def _capacity(usage: _Usage) -> int:
    # Half of the disk that the cache could take stays free, for checkpoints.
    return min(limit(), (shutil.disk_usage(_root()).free + usage.total) // 2)


def capacity() -> int:
    """Return how many bytes the cache may hold of data that could also be read remotely."""
    with _usage() as usage:
        return _capacity(usage)


def reserve(incoming: int) -> bool:
    """Reserve room for bytes that could also be read remotely, and return whether they fit."""
    with _usage() as usage:
        if incoming > (most := _capacity(usage)):
            return False
        _evict(usage, incoming, most)
        if fits := usage.total + incoming <= most:
            usage.total += incoming
        return fits
