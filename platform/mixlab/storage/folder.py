"""Storage in a folder, which every machine that uses it must see at the same path."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mixlab.files import atomic_write, file_digest, json_digest, sync
from mixlab.storage.memo import file_digests, memo_lock
from mixlab.storage.ranges import DamagedError, LocalFile, RangeFiles
from mixlab.storage.storage import Digests, FileInfo, Sizes, Storage

_ABSENT = (FileNotFoundError, NotADirectoryError)
_FULL_BYTES = 10**6


def is_full(path: Path) -> bool:
    """Return whether the disk that holds the path, or would hold it, is out of space or inodes."""
    disk = os.statvfs(next(place for place in (path, *path.parents) if place.exists()))
    no_room = disk.f_blocks and disk.f_bavail * disk.f_frsize < _FULL_BYTES
    return bool(no_room or (disk.f_files and not disk.f_favail))


@dataclass(frozen=True)
class FolderStorage(Storage):
    root: Path
    remote = False

    def address(self, name: str = "") -> str:
        return str(self.root / name)

    def read(self, name: str) -> str | None:
        with suppress(*_ABSENT):
            return (self.root / name).read_text(encoding="utf-8", errors="replace")
        return None

    def write(self, name: str, text: str, *, replace: bool = True) -> None:
        atomic_write(self.root / name, text, replace=replace)

    def list_files(self, folder: str) -> dict[str, FileInfo]:
        top, found = self.root / folder, {}
        for parent, _, names in os.walk(top):
            for path in (Path(parent, name) for name in names):
                with suppress(*_ABSENT):
                    found[path.relative_to(top).as_posix()] = FileInfo(path.stat().st_size)
        return found

    def remove(self, name: str) -> None:
        with suppress(*_ABSENT):
            (self.root / name).unlink()

    def remove_folder(self, folder: str) -> None:
        shutil.rmtree(self.root / folder, ignore_errors=True)

    @contextmanager
    def staging_folder(self, folder: str) -> Iterator[Path]:
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        yield self.root / folder

    def persist(self, folder: str, files: list[str]) -> dict[str, str]:
        paths = [self.root / folder / name for name in files]
        top = self.root / folder
        # Every subfolder is synced too, so that the links that `copy` made are durable.
        for path in {*paths, *(Path(inner) for inner, _, _ in os.walk(top)), top.parent}:
            sync(path)
        return dict(zip(files, map(file_digest, paths), strict=True))

    def copy(self, source: str, target: str, files: Digests, prefix: str = "") -> None:
        for name in files:
            path = self.root / target / f"{prefix}{name}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(self.root / source / name)

    def verify(self, folder: str, files: Digests, etags: Digests | None = None) -> bool:
        with suppress(*_ABSENT, IsADirectoryError):
            return file_digests([self.root / folder / name for name in files]) == [*files.values()]
        return False

    @contextmanager
    def open_ranges(
        self,
        folder: str,
        files: Digests,
        etags: Digests | None = None,
        sizes: Sizes | None = None,
        own: Collection[str] | None = None,
    ) -> Iterator[RangeFiles]:
        checked = files if own is None else {name: files[name] for name in own}
        with memo_lock(json_digest(dict(checked))), self.open_folder(folder, checked) as path:
            opened = {name: LocalFile(path / name) for name in files}
        yield opened

    @contextmanager
    def open_folder(
        self, folder: str, files: Digests, sizes: Sizes | None = None
    ) -> Iterator[Path]:
        if not self.verify(folder, files):
            raise DamagedError.at(self.address(folder))
        yield self.root / folder
