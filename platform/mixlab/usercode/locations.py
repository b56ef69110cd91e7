"""Find the code and data files that a study names, within MIXLAB_CODE_ROOTS if it was submitted."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mixlab.usercode.errors import CodeError, UntrustedCodeError
from mixlab.usercode.snapshot import Code
from mixlab.variables import variables

MAX_FILES = 1000


def _path(folder: Path, name: str) -> Path:
    return Path(os.path.normpath(folder.absolute() / os.path.expanduser(name)))  # noqa: PTH111


def _is_inside(path: Path, roots: Sequence[Path]) -> bool:
    return any(map(Path(os.path.realpath(path)).is_relative_to, roots))


@dataclass(frozen=True)
class CodeFinder:
    folder: Path
    """The folder that relative paths start from."""
    roots: tuple[Path, ...] | None = None
    """The folders that code may come from. It is None for a user's own study."""
    data_roots: tuple[Path, ...] = ()
    """The folders that data files may also come from."""
    has_own_folder: bool = True
    """If false, a relative path that leads outside `roots` starts from the first of them."""

    @classmethod
    def for_submitted(cls, folder: Path, data_roots: tuple[Path, ...], *, is_own: bool) -> Self:
        named = filter(None, map(str.strip, re.split("[,:]", variables().code_roots)))
        return cls(folder, tuple(Path(n).expanduser().resolve() for n in named), data_roots, is_own)

    def _allows(self, path: Path, others: Sequence[Path] = ()) -> bool:
        return self.roots is None or _is_inside(path, (*self.roots, *others))

    def _check(self, path: Path, name: str, others: Sequence[Path] = ()) -> None:
        """Refuse a path that is not allowed, without revealing whether it exists."""
        if not self._allows(path, others):
            roots = ", ".join(map(str, self.roots or ())) or "none is set"
            raise UntrustedCodeError(
                f"'{name}' leads outside the server's MIXLAB_CODE_ROOTS ({roots}). Name code "
                "that is there, or run the study with `mixlab run`."
            )

    def _data(self, folder: Path, name: str) -> list[Path]:
        """Return the files that a path, a folder or a glob stands for."""
        self._check(place := _path(folder, name), name, self.data_roots)
        pattern = str(_path(Path(glob.escape(str(folder))), name))
        if place.is_dir():
            pattern = f"{glob.escape(str(place))}/**"
        listed = [place] if place.is_file() else map(Path, glob.iglob(pattern, recursive=True))  # noqa: PTH207
        found = []
        for path in (path for path in listed if path.is_file() and path.suffix != ".pyc"):
            self._check(path, name, self.data_roots)
            found.append(path)
            if len(found) > MAX_FILES:
                raise CodeError(f"'{name}' has over {MAX_FILES:,} files. Put them in an archive.")
        if not found:
            raise CodeError(f"`files` names '{name}', but no local file is there. Correct it.")
        return found

    def snapshot(self, name: str, files: Sequence[str]) -> Code:
        """Take a snapshot of the named Python file, with these data files."""
        folder = self.folder
        if self.roots and not self.has_own_folder and not self._allows(_path(folder, name)):
            other = _path(self.roots[0], name)
            folder = self.roots[0] if self._allows(other) and other.is_file() else folder
        self._check(entry := _path(folder, name), name)
        if entry.suffix != ".py" or "." in entry.stem:
            raise CodeError(f"'{name}' is not named like a module. Name it like ideas.py.")
        if not entry.is_file():
            raise CodeError(f"there is no file {entry}. A path starts from the study's folder.")
        folders = [each for each in (entry.parent, _path(folder, ".")) if self._allows(each)]
        try:
            data = {each: self._data(folder, each) for each in files}
            written = [(name, [entry]), *data.items()]
            return Code.take(
                entry,
                folders,
                [path for paths in data.values() for path in paths],
                _path(folder, "."),
                {path for each, paths in written if each.startswith(("/", "~")) for path in paths},
                lambda path: self._check(path, path.name),
            )
        except PermissionError as error:
            raise CodeError(f"{error.filename}: {error.strerror}. Make it readable.") from None
