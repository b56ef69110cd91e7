"""Read one stored file in S3 through this machine's cache, whole or by range.

A whole copy is verified by its SHA-256, and a range by the file's checksum table. Locks ensure that
the processes of one machine fetch each byte once, as long as the cache has room.
"""

import os
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from pathlib import Path

from mixlab.errors import MixlabError, UnavailableError
from mixlab.files import file_digest, file_lock, json_digest
from mixlab.storage import cache, checksums, s3
from mixlab.storage.cache import CacheReservation, SparseCopy
from mixlab.storage.memo import file_digests
from mixlab.storage.ranges import DamagedError, LocalFile, RangeFile, map_reads

CHUNK_BYTES = 8 << 20
_CHANGED = (FileNotFoundError, FileExistsError)  # The object is missing, shorter, or has changed.


class RemoteFile(RangeFile):
    remote = True

    def __init__(
        self,
        folder: s3.S3Location,
        name: str,
        digest: str,
        local: Path,
        allowance: CacheReservation,
        size: int | None = None,
        etag: str | None = None,
    ) -> None:
        """`local` is the folder's copy in the cache. If `size` is None, S3 is asked for it."""
        self._object, self._table = folder / name, folder / checksums.table_name(digest)
        self.address, self._digest, self._size, self._etag = str(self._object), digest, size, etag
        self._local, self._name, self._allowance = local, name, allowance
        self._copy: LocalFile | None = None
        self._own_table: bytes | None = None

    @property
    def size(self) -> int:
        if self._size is None:
            found = self._head()
            self._size, self._etag = found.size, self._etag or found.etag
        return self._size

    def _head(self) -> s3.S3Object:
        try:
            return self._object.head()
        except FileNotFoundError:
            raise DamagedError.at(self.address) from None

    def _scratch(self, ending: str) -> Path:
        name = f"{json_digest(self._name)[:16]}-{Path(self._name).name[-100:]}.{ending}"
        return self._local / ".partial" / name

    def _lock(self) -> AbstractContextManager[int]:
        return file_lock(self._scratch("lock"))

    def local_copy(self, *, fetch: bool = False) -> Path | None:
        if self._copy is None and (fetch or (self._local / self._name).exists()):
            with self._lock():
                if not self._find_copy() and fetch and cache.reserve(self.size):
                    self._download()
        return self._copy.path if self._copy else None

    def download(self) -> Path:
        with self._lock():
            if not self._find_copy():
                cache.make_room(self.size)
                self._download()
        return self._local / self._name

    def prepare(self) -> None:
        """Check that the object is unchanged, and build its checksum table if that is missing."""
        if checksums.has_table(self._name):
            self._read_range(0, 1)
        if self._etag or not checksums.has_table(self._name):
            self._check_version()

    def _check_version(self) -> None:
        if (found := self._head()).etag != self._etag:
            # A restored backup has new ETags too, so the digest decides.
            with file_lock(self._scratch("version")), suppress(*_CHANGED):
                if found.digest() == self._digest:
                    self._etag = found.etag
                    return
            raise DamagedError.at(self.address)

    def _find_copy(self) -> bool:
        if self._copy is None and (path := self._local / self._name).exists():
            if file_digests([path]) == [self._digest]:
                self._copy = LocalFile(path)
            else:
                path.unlink()
        return self._copy is not None

    def _download(self) -> None:
        download, path = self._scratch("download"), self._local / self._name
        try:
            with download.open("wb", buffering=0) as file:

                def fetch(start: int) -> None:
                    data = self._object.read(start, min(start + CHUNK_BYTES, self.size))
                    while data:  # After a short write, the next one raises the cause.
                        written = os.pwrite(file.fileno(), data, start)
                        start, data = start + written, data[written:]

                with suppress(*_CHANGED):
                    map_reads(fetch, range(0, self.size, CHUNK_BYTES))
            if file_digest(download) != self._digest:
                raise DamagedError.at(self.address)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._copy = LocalFile(download.replace(path))
        finally:
            download.unlink(missing_ok=True)

    @cached_property
    def _blocks(self) -> SparseCopy:
        block = checksums.block_size(self._name, self.size)
        return SparseCopy(self._scratch("blocks"), self.size, block, self._fetch, self._allowance)

    @cached_property
    def _entries(self) -> SparseCopy:
        size = (-(-self.size // self._blocks.block) + 1) * checksums.ENTRY
        path, fetch = self._scratch("crc32"), self._table.read
        return SparseCopy(path, size, checksums.ENTRY, fetch, self._allowance)

    def _fetch(self, start: int, end: int) -> bytes:
        try:
            return self._object.read(start, end, self._etag)
        except FileExistsError:
            self._check_version()
            return self._object.read(start, end, self._etag)

    def _block_range(self, start: int, end: int) -> tuple[int, int]:
        return start // self._blocks.block, -(-end // self._blocks.block)

    def prefetch(self, start: int, end: int) -> None:
        if start < end and not self.local_copy():
            first, last = self._block_range(start, end)
            with suppress(*_CHANGED):  # The next read reports a missing object.
                self._entries.prefetch(first, last + 1)
                self._blocks.prefetch(first, last)

    def read(self, start: int, end: int) -> bytes:
        if self.local_copy() and self._copy:
            return self._copy.read(start, end)
        return self._read_range(start, end) if start < end else b""

    def _read_range(self, start: int, end: int) -> bytes:
        if end > self.size:
            raise DamagedError.at(self.address)
        read = partial(self._read_verified, start, end)
        if (data := read(refetch=False)) is None:
            with self._lock():
                # The cache may be damaged, or another process may have just made the table.
                if (data := read(refetch=True)) is None:
                    self._make_table()
                    data = read(refetch=True)
        if data is None:
            raise DamagedError.at(self.address)
        return data

    def _read_verified(self, start: int, end: int, *, refetch: bool) -> bytes | None:
        first, last = self._block_range(start, end)
        with suppress(*_CHANGED):
            before, after = self._ends(first, last, refetch)
            blocks = self._blocks.read(first, last, refetch=refetch)
            if checksums.matches(blocks, before, after):
                offset = first * self._blocks.block
                return blocks[start - offset : end - offset]
        return None

    def _ends(self, first: int, last: int, refetch: bool) -> tuple[bytes, bytes]:
        """Return the table's entries before and after a run of blocks."""
        entry, read = checksums.ENTRY, partial(self._entries.read, refetch=refetch)
        if self._own_table:
            entries = self._own_table[first * entry : (last + 1) * entry]
        elif last - first <= 2 or self._blocks.block >= 32 * entry:
            entries = read(first, last + 1)  # The entries between cost less than a request.
        else:
            entries = read(first, first + 1) + read(last, last + 1)
        return entries[:entry], entries[-entry:]

    def _make_table(self) -> None:
        """Rebuild a table that is missing or disagrees, unless the SHA-256 shows a damaged file."""
        if not self._find_copy() and cache.reserve(self.size):
            self._download()
        file = self._copy.path.open("rb") if self._copy else self._head().open()
        digest, table = "", b""
        with file, suppress(*_CHANGED):
            digest, table = checksums.digest_and_table(file, self._blocks.block)
        if digest != self._digest:
            raise DamagedError.at(self.address)
        try:
            self._table.write(table)
        except UnavailableError:
            raise
        except MixlabError:  # The credentials may allow only reading.
            self._own_table = table
