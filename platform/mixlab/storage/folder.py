"""Storage in a folder, which every machine that uses it must see at the same path."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mixlab.files import file_digest, sync, write_whole
from mixlab.storage.memo import digests
from mixlab.storage.storage import DamagedError, Digests, Entry, Storage

_ABSENT = (FileNotFoundError, NotADirectoryError)


@dataclass(frozen=True)
class Folder(Storage):
    root: Path
    remote = False

    def address(self, name: str = "") -> str:
        return str(self.root / name)

    def read(self, name: str) -> str | None:
        with suppress(*_ABSENT):
            return (self.root / name).read_text(encoding="utf-8", errors="replace")
        return None

    def write(self, name: str, text: str, *, replace: bool = True) -> None:
        write_whole(self.root / name, text, replace=replace)

    def listing(self, folder: str) -> dict[str, Entry]:
        top, found = self.root / folder, {}
        for parent, _, names in os.walk(top):
            for path in (Path(parent, name) for name in names):
                with suppress(*_ABSENT):
                    found[path.relative_to(top).as_posix()] = Entry(path.stat().st_size)
        return found

    def remove(self, name: str) -> None:
        with suppress(*_ABSENT):
            (self.root / name).unlink()

    def remove_folder(self, folder: str) -> None:
        shutil.rmtree(self.root / folder, ignore_errors=True)

    @contextmanager
    def writing(self, folder: str) -> Iterator[Path]:
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        yield self.root / folder

    def keep(self, folder: str, files: list[str]) -> dict[str, str]:
        paths = [self.root / folder / name for name in files]
        top = self.root / folder
        for path in {*paths, *(path.parent for path in paths), top, top.parent}:
            sync(path)
        return dict(zip(files, map(file_digest, paths), strict=True))

    def copy(self, source: str, target: str) -> None:
        (self.root / target).hardlink_to(self.root / source)

    def is_whole(self, folder: str, files: Digests, etags: Digests | None = None) -> bool:
        with suppress(*_ABSENT, IsADirectoryError):
            return digests([self.root / folder / name for name in files]) == [*files.values()]
        return False

    @contextmanager
    def reading(self, folder: str, files: Digests) -> Iterator[Path]:
        if not self.is_whole(folder, files):
            raise DamagedError(f"{self.address(folder)} is missing or damaged.")
        yield self.root / folder
