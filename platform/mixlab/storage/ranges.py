"""Stored files that are read by byte range, wherever they lie."""

import io
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mixlab.errors import MixlabError

T = TypeVar("T")
R = TypeVar("R")
THREADS = 16
_BLOCKS_HELD = 16


class DamagedError(MixlabError):
    """A stored file is missing, or is not the one that was written."""

    address = ""

    @classmethod
    def at(cls, address: str) -> "DamagedError":
        error = cls(f"{address} is missing or damaged.")
        error.address = address
        return error


class RangeFile(ABC):
    """A file that gives only bytes that were written to it, or else raises DamagedError.

    Any number of threads may read it at once.
    """

    address: str
    remote: bool

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read(self, start: int, end: int) -> bytes: ...

    @abstractmethod
    def prefetch(self, start: int, end: int) -> None:
        """Brings a range to this machine in few requests, if the cache has room."""

    @abstractmethod
    def local_copy(self, *, fetch: bool = False) -> Path | None:
        """The whole file, if this machine has it. `fetch` downloads it if the cache has room."""

    @abstractmethod
    def download(self) -> Path:
        """The whole file on this machine, even if that takes the cache past its limit."""


RangeFiles = Mapping[str, RangeFile]
"""The files of a folder, by their names within it."""


class LocalFile(RangeFile):
    remote = False

    def __init__(self, path: Path) -> None:
        self.path, self.address = path, str(path)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def read(self, start: int, end: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), end - start, start)
        if len(data) < end - start:
            raise DamagedError.at(self.address)
        return data

    def prefetch(self, start: int, end: int) -> None:
        """The bytes are here already."""

    def local_copy(self, *, fetch: bool = False) -> Path:
        return self.path

    def download(self) -> Path:
        return self.path


def as_range_files(folder: Path | RangeFiles) -> RangeFiles:
    """Lets a reader take a plain folder as well as stored files."""
    if isinstance(folder, Path):
        return {path.name: LocalFile(path) for path in folder.iterdir()}
    return folder


def map_reads(read: Callable[[T], R], items: Sequence[T], *, remote: bool = True) -> list[R]:
    """Maps on threads, so that requests overlap. Local reads gain nothing from them."""
    if not remote or len(items) < 2:
        return [read(item) for item in items]
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(read, items))


def open_in_blocks(read: Callable[[int, int], bytes], size: int, block: int) -> io.BufferedReader:
    """A remote file for a reader that goes back and forth, as between Parquet's columns.

    It keeps the latest blocks, so that each is fetched once.
    """
    return io.BufferedReader(_Blocks(read, size, block), 1 << 16)


class _Blocks(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int, block: int) -> None:
        self.size, self.block, self.position = size, block, 0
        self._block_at = lru_cache(_BLOCKS_HELD)(lambda at: read(at, min(at + block, size)))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size:
            return 0
        start = self.position % self.block
        data = memoryview(self._block_at(self.position - start))[start : start + len(buffer)]
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def close(self) -> None:
        self._block_at.cache_clear()
        super().close()


class TensorRange(NamedTuple):
    """Where a tensor lies in a safetensors file."""

    dtype: str
    shape: list[int]
    start: int
    end: int


def read_header(file: RangeFile) -> tuple[dict[str, TensorRange], dict[str, str]]:
    """A safetensors file's tensors and metadata. The library itself reads only local files."""
    base = 8 + int.from_bytes(file.read(0, 8), "little")
    if base > file.size:
        raise DamagedError.at(file.address)
    header = json.loads(file.read(8, base))
    metadata = header.pop("__metadata__", {})
    tensors = {
        name: TensorRange(each["dtype"], each["shape"], *(base + n for n in each["data_offsets"]))
        for name, each in header.items()
    }
    return tensors, metadata
