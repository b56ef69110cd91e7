"""Read local and remote files by byte range, including the headers of safetensors files."""

import io
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from mixlab.errors import MixlabError

T = TypeVar("T")
R = TypeVar("R")
THREADS = 16


class DamagedError(MixlabError):
    """A stored file is missing, or is not the one that was written."""

    address = ""

    @classmethod
    def at(cls, address: str) -> "DamagedError":
        error = cls(f"{address} is missing or damaged.")
        error.address = address
        return error


class RangeFile(ABC):
    """A file that returns only the bytes that were written to it, or else raises DamagedError.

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
        """Fetch a range in few requests, if the cache has room for it."""

    @abstractmethod
    def local_copy(self, *, fetch: bool = False) -> Path | None:
        """Return the local copy, if there is one. `fetch` downloads it if the cache has room."""

    @abstractmethod
    def download(self) -> Path:
        """Return a local copy of the whole file, even if that takes the cache past its limit."""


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
        """Do nothing, since the bytes are already local."""

    def local_copy(self, *, fetch: bool = False) -> Path:
        return self.path

    def download(self) -> Path:
        return self.path


def as_range_files(folder: Path | RangeFiles) -> RangeFiles:
    """Return the files of a plain folder as range files, or range files unchanged."""
    if isinstance(folder, Path):
        return {path.name: LocalFile(path) for path in folder.iterdir()}
    return folder


def map_reads(read: Callable[[T], R], items: Sequence[T], *, remote: bool = True) -> list[R]:
    """Map `read` over the items on threads so that requests overlap, if they are `remote`."""
    if not remote or len(items) < 2:
        return [read(item) for item in items]
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(read, items))


def open_in_blocks(
    read: Callable[[int, int], bytes], size: int, block: int, held: int
) -> io.BufferedReader:
    """Open a file whose bytes come from `read(start, end)`, which is called for whole blocks.

    The latest `held` blocks are kept, for a reader that seeks back, as between Parquet's columns.
    """
    from fsspec.spec import AbstractBufferedFile

    class BlockFile(AbstractBufferedFile):  # type: ignore[misc]
        def _fetch_range(self, start: int, end: int) -> bytes:
            return read(start, min(end, size))

        def close(self) -> None:
            self.cache.__dict__.clear()  # Its reference cycle would keep the blocks in memory.
            super().close()

    cache = {"cache_type": "blockcache", "cache_options": {"maxblocks": held}}
    return io.BufferedReader(BlockFile(None, "", block_size=block, size=size, **cache), 1 << 16)


class TensorRange(NamedTuple):
    """A tensor's dtype, shape and byte range in a safetensors file."""

    dtype: str
    shape: list[int]
    start: int
    end: int


def read_header(file: RangeFile) -> tuple[dict[str, TensorRange], dict[str, str]]:
    """Return a safetensors file's tensors and metadata. The library reads only local files."""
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
