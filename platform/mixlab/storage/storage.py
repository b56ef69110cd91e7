"""The interface of artifact storage. Names are relative, with `/` between their parts."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from mixlab.storage.ranges import DamagedError, RangeFiles

__all__ = ["DamagedError", "Digests", "FileInfo", "Sizes", "Storage"]

Digests = Mapping[str, str]
"""Each file's SHA-256, by its name within a folder."""
Sizes = Mapping[str, int]


class FileInfo(NamedTuple):
    size: int
    etag: str | None = None


class Storage(ABC):
    """A place for files. It is pickled for workers, so it holds an address and no credentials."""

    remote: bool
    """Whether machines that share no file system can all reach it."""

    @abstractmethod
    def address(self, name: str = "") -> str:
        """Return the path or `s3://` address of a name."""

    @abstractmethod
    def read(self, name: str) -> str | None:
        """Return the text of a small file, or None if it does not exist."""

    @abstractmethod
    def write(self, name: str, text: str, *, replace: bool = True) -> None:
        """Write a file atomically. Without `replace`, raise FileExistsError if it exists."""

    @abstractmethod
    def list_files(self, folder: str) -> dict[str, FileInfo]:
        """Return every file under a folder, by its name within that folder."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove one file, if it exists."""

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """Remove a folder, but nothing else whose name has the same prefix."""

    @abstractmethod
    def staging_folder(self, folder: str) -> AbstractContextManager[Path]:
        """Open a local folder in which to write files for `persist`."""

    @abstractmethod
    def persist(self, folder: str, files: list[str]) -> dict[str, str]:
        """Make files from `staging_folder` durable, and return their digests."""

    @abstractmethod
    def copy(self, source: str, target: str, files: Digests, prefix: str = "") -> None:
        """Copy stored files to another folder without fetching them, and prefix their names."""

    @abstractmethod
    def verify(self, folder: str, files: Digests, etags: Digests | None = None) -> bool:
        """Return whether the files have these digests. An unchanged ETag saves reading a file."""

    @abstractmethod
    def open_ranges(
        self,
        folder: str,
        files: Digests,
        etags: Digests | None = None,
        sizes: Sizes | None = None,
        own: Collection[str] | None = None,
    ) -> AbstractContextManager[RangeFiles]:
        """Open files for reading by range. Opening or reading them may raise DamagedError.

        Workers can divide the verification among them: each names its `own` files, and none reads
        until all have opened them.
        """

    @abstractmethod
    def open_folder(
        self, folder: str, files: Digests, sizes: Sizes | None = None
    ) -> AbstractContextManager[Path]:
        """Open a local folder with verified copies of the files, or raise DamagedError."""

    @contextmanager
    def open_file(
        self, folder: str, name: str, digest: str, size: int | None = None
    ) -> Iterator[Path]:
        """Open a local copy of one file, which the cache can evict separately from its folder."""
        with self.open_folder(folder, {name: digest}) as path:
            yield path / name
