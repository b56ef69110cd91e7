"""A sparse local copy of a remote file, which holds the blocks that this machine has fetched.

Each block is at its own offset. After the last block, one byte per block says whether that block is
present. Nothing here is trusted: the reader verifies all that it gets.
"""

import fcntl
import os
import re
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mixlab.storage import cache

_MISSING = re.compile(b"[^\1]+")
_ROUNDING = 4 * 4096  # The data and its marks can each spill into two more pages.


class CacheReservation:
    """Room in the cache, reserved ahead so that a small write need not take the cache's lock."""

    def __init__(self) -> None:
        self._left, self._lock = 0, threading.Lock()

    def take(self, size: int) -> bool:
        with self._lock:
            if size > self._left:
                if not cache.reserve(more := size - self._left + min(cache.limit() >> 8, 1 << 22)):
                    return False
                self._left += more
            self._left -= size
            return True

    def give_back(self, size: int) -> None:
        with self._lock:
            self._left += size


class SparseCopy:
    def __init__(
        self,
        path: Path,
        size: int,
        block: int,
        fetch: Callable[[int, int], bytes],
        allowance: CacheReservation,
    ) -> None:
        self.path, self.size, self.block = path, size, block
        self.fetch, self.allowance = fetch, allowance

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
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if sys.platform == "linux":
                region = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, first, last - first, 0)
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, region)
            else:  # Elsewhere, a lock on a range does not keep out the process's own threads.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)
