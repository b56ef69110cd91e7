"""What a place to keep files must do. Names are relative, with `/` between their parts."""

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
    """It is pickled and sent to workers, so it holds an address and never a credential."""

    remote: bool
    """Whether machines that share no file system can all reach it."""

    @abstractmethod
    def address(self, name: str = "") -> str: ...

    @abstractmethod
    def read(self, name: str) -> str | None:
        """A small text file, or None if there is none."""

    @abstractmethod
    def write(self, name: str, text: str, *, replace: bool = True) -> None:
        """Writes all or nothing. Without `replace`, raises FileExistsError if beaten to it."""

    @abstractmethod
    def list_files(self, folder: str) -> dict[str, FileInfo]:
        """Every file below a folder, by its name within it."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Removes one file, if it is there."""

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """Removes a folder, and nothing whose name merely starts the same."""

    @abstractmethod
    def staging_folder(self, folder: str) -> AbstractContextManager[Path]:
        """A folder on this machine in which to make files, for `persist` to take."""

    @abstractmethod
    def persist(self, folder: str, files: list[str]) -> dict[str, str]:
        """Makes files from `staging_folder` durable, and returns their digests."""

    @abstractmethod
    def copy(self, source: str, target: str, files: Digests, prefix: str = "") -> None:
        """Copies kept files to another folder without fetching them, with a prefix to each name."""

    @abstractmethod
    def verify(self, folder: str, files: Digests, etags: Digests | None = None) -> bool:
        """Whether the files have these digests. One whose ETag is unchanged is not read."""

    @abstractmethod
    def open_ranges(
        self,
        folder: str,
        files: Digests,
        etags: Digests | None = None,
        sizes: Sizes | None = None,
        own: Collection[str] | None = None,
    ) -> AbstractContextManager[RangeFiles]:
        """The files, to be read by range. Opening or reading them may raise DamagedError.

        Workers can share the hashing: each names its `own` files, and none reads until all opened.
        """

    @abstractmethod
    def open_folder(
        self, folder: str, files: Digests, sizes: Sizes | None = None
    ) -> AbstractContextManager[Path]:
        """A folder on this machine with the whole files, checked. Raises DamagedError."""

    @contextmanager
    def open_file(
        self, folder: str, name: str, digest: str, size: int | None = None
    ) -> Iterator[Path]:
        with self.open_folder(folder, {name: digest}) as path:
            yield path / name
