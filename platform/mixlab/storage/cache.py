"""The local cache of whole and sparse files from S3, with LRU eviction at MIXLAB_CACHE_GB.

A folder that any process is using is never evicted, so the cache passes its limit only while
running steps need more whole files than that at once.

Processes share a running total. The cache is walked only when that total passes the limit, and is
then emptied to nine tenths of it, so the cost of a fetch does not grow with the cache.
"""

import fcntl
import os
import re
import shutil
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from mixlab.environment import home, writable_home
from mixlab.files import file_lock, json_digest, open_descriptor
from mixlab.retry import announce_if_slow
from mixlab.variables import variables

_LOW_WATER = 0.9
_RECOUNT_SECONDS = 60
_RECORD = struct.Struct("<qd")
_MISSING = re.compile(b"[^\1]+")
_ROUNDING = 4 * 4096  # The data and its marks can each spill into two more pages.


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
    waiting = announce_if_slow(f"Waiting for another process that is tidying {_root()}.")
    with file_lock(_root().with_suffix(".usage"), waiting) as descriptor:
        record = os.pread(descriptor, _RECORD.size, 0)
        # A damaged total that is too large leads to a recount by itself.
        known = len(record) == _RECORD.size and _RECORD.unpack(record)[0] >= 0
        usage = _Usage(*_RECORD.unpack(record)) if known else _Usage(_size(_root()))
        yield usage
        with suppress(OSError):  # On a full disk, the next process counts again.
            os.pwrite(descriptor, _RECORD.pack(*astuple(usage)), 0)


@contextmanager
def _lock(folder: Path, how: int) -> Iterator[None]:
    """Lock a folder. Raise FileNotFoundError if it was evicted before the lock was granted."""
    with open_descriptor(folder) as descriptor:
        fcntl.flock(descriptor, how)
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise FileNotFoundError(folder)
        yield


@contextmanager
def use_folder(address: str) -> Iterator[Path]:
    """Yield the cache's folder for an address, which is not evicted until the block ends."""
    writable_home()
    folder = cache_folder(address)
    try:
        with ExitStack() as held:
            while True:
                folder.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # Another process has just evicted it.
                    held.enter_context(_lock(folder, fcntl.LOCK_SH))
                    break
            os.utime(folder)
            yield folder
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


class CacheReservation:
    """Room in the cache, reserved ahead so that a small write need not take the cache's lock."""

    def __init__(self) -> None:
        self._left, self._lock = 0, threading.Lock()

    def take(self, size: int) -> bool:
        with self._lock:
            if size > self._left:
                if not reserve(more := size - self._left + min(limit() >> 8, 1 << 22)):
                    return False
                self._left += more
            self._left -= size
            return True

    def give_back(self, size: int) -> None:
        with self._lock:
            self._left += size


@dataclass
class SparseCopy:
    """A sparse local copy of a remote file, which holds the blocks that this machine has fetched.

    Each block is at its own offset. After the last block, one byte per block says whether that
    block is present. Nothing here is trusted: the reader verifies all that it gets.
    """

    path: Path
    size: int
    block: int
    fetch: Callable[[int, int], bytes]
    allowance: CacheReservation

    def read(self, first: int, last: int, *, refetch: bool = False) -> bytes:
        """Return blocks `first` to `last`. Those that do not fit in the cache are not kept."""
        with self._lock(first, last) as descriptor:
            start, end = self._span(first, last)
            data = bytearray(os.pread(descriptor, end - start, start).ljust(end - start, b"\0"))
            for run in [(first, last)] if refetch else self._missing(descriptor, first, last):
                low, high = self._span(*run)
                data[low - start : high - start] = fetched = self.fetch(low, high)
                if self.allowance.take(cost := self._cost(*run)):
                    self._write(descriptor, run, fetched, cost)
            return bytes(data)

    def prefetch(self, first: int, last: int) -> None:
        with self._lock(first, last) as descriptor:
            for run in self._missing(descriptor, first, last):
                if self.allowance.take(cost := self._cost(*run)):
                    self._write(descriptor, run, self.fetch(*self._span(*run)), cost)

    def _span(self, first: int, last: int) -> tuple[int, int]:
        return first * self.block, min(last * self.block, self.size)

    def _cost(self, first: int, last: int) -> int:
        return (last - first) * (self.block + 1) + _ROUNDING

    def _missing(self, descriptor: int, first: int, last: int) -> list[tuple[int, int]]:
        marks = os.pread(descriptor, last - first, self.size + first).ljust(last - first, b"\0")
        return [(first + run.start(), first + run.end()) for run in _MISSING.finditer(marks)]

    def _write(self, descriptor: int, run: tuple[int, int], data: bytes, cost: int) -> None:
        (first, last), before = run, os.fstat(descriptor).st_blocks
        with suppress(OSError):  # On a full disk the blocks are read without being kept.
            if os.pwrite(descriptor, data, first * self.block) == len(data):
                os.pwrite(descriptor, b"\1" * (last - first), self.size + first)
        self.allowance.give_back(max(0, cost - (os.fstat(descriptor).st_blocks - before) * 512))

    @contextmanager
    def _lock(self, first: int, last: int) -> Iterator[int]:
        """Lock these blocks against other threads and processes, so that none is fetched twice."""
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with open_descriptor(self.path, create=True) as descriptor:
            if sys.platform == "linux":
                region = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, first, last - first, 0)
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, region)
            else:  # Elsewhere, a lock on a range does not keep out the process's own threads.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
