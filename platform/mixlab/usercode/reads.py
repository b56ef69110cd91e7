"""Refuse a read, by a researcher's code, of a file that is in no key.

An audit hook sees every file that Python opens and every folder that it lists, for any library. It
acts only while a researcher's code is on the stack. Native code raises no audit event, so a path
that is meant for a native reader is found among the code's strings instead.
"""

import ast
import glob
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from types import FrameType
from typing import Any

from mixlab.storage.memo import file_digests, file_stamp
from mixlab.usercode.calls import RUNNING
from mixlab.usercode.errors import PACKAGE, CodeError, place_in_code, shown_name
from mixlab.usercode.library_files import is_installed, is_library_state, is_within
from mixlab.usercode.snapshot import Code

NATIVE_READERS = {
    *("pyarrow", "polars", "duckdb", "h5py", "lmdb", "cv2", "faiss", "onnxruntime", "safetensors"),
    *("fasttext", "kenlm", "sentencepiece", "tokenizers", "xgboost", "lightgbm", "ctranslate2"),
}
"""The libraries that are known to open files without Python."""
READ = "mixlab.read"
"""The audit event that mixlab raises for a file or folder that a researcher asks it to read."""

_LISTINGS = ("os.listdir", "os.scandir")
_GLOBS = ("glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob")
_EVENTS = frozenset(("open", "sqlite3.connect", "os.mkdir", "os.rename", READ, *_LISTINGS, *_GLOBS))
_IMPORTS = ("importlib._bootstrap", "_frozen_importlib", "zipimport")
# These read source files for a traceback, or search `sys.path` for distributions.
_INTROSPECTION = ("linecache", "importlib.metadata", "importlib_metadata", "pkg_resources")


def _given_paths(value: object, depth: int = 3) -> Iterator[Path]:
    """Yield the path that an argument is, or the paths of the `SourceFile`s that it holds."""
    if isinstance(value, Path) and depth == 3:
        yield value
    elif isinstance(value, tuple) and isinstance(path := getattr(value, "path", None), Path):
        yield path
    elif depth and (isinstance(value, tuple | list) or hasattr(value, "__pydantic_fields__")):
        for item in value if isinstance(value, tuple | list) else vars(value).values():
            yield from _given_paths(item, depth - 1)


def strings_in(value: object) -> Iterator[str]:
    """Yield every string in some plain data."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item)


@dataclass
class ReadGuard:
    """Decides what one snapshot's code may read. Its methods take real paths."""

    code: Code
    folder: str
    libraries: Sequence[str]
    """The files and folders of the libraries that are edited in place, which are in the key."""
    written: set[str] = field(default_factory=set)
    """The files and folders that the code has made in this process."""
    _compared: dict[tuple[object, ...], bool] = field(default_factory=dict)

    def _is_declared(self, path: Path) -> bool:
        """Return whether a file has the name and the content of one in the snapshot."""
        if (seen := (path, *file_stamp(path))) not in self._compared:
            files = self.code.files.items()
            digests = {digest for name, digest in files if PurePosixPath(name).name == path.name}
            self._compared[seen] = bool(digests) and file_digests([path])[0] in digests
        return self._compared[seen]

    def allows(self, path: str, *, by_library: bool = False) -> bool:
        """Return whether the code may read an existing file, or list an existing folder."""
        if is_within(path, (self.folder, *self.libraries)) or is_installed(path):
            return True
        place = Path(path)
        if not self.written.isdisjoint(map(str, (place, *place.parents))):
            return True
        given = (
            each for call in [*RUNNING] for value in call.given for each in _given_paths(value)
        )
        if is_within(path, map(os.path.realpath, given)) or (by_library and is_library_state(path)):
            return True
        if not place.is_dir():
            return self._is_declared(place)
        inside = map(Path, glob.iglob(f"{glob.escape(path)}/**", recursive=True))  # noqa: PTH207
        files = (each for each in inside if each.is_file() and each.suffix != ".pyc")
        return (first := next(files, None)) is not None and all(
            str(each) in self.written or self._is_declared(each)
            for group in ([first], files)
            for each in group
        )

    def _original(self, path: str) -> str | None:
        """Return where a path within the snapshot would lead among the researcher's own files."""
        if not (self.code.origin and is_within(path, [os.path.dirname(self.folder)])):  # noqa: PTH120
            return None
        relative = os.path.relpath(path, Path(self.folder, self.code.start))
        return os.path.normpath(self.code.origin / relative)

    def _left_out(self, path: str, *, is_pattern: bool = False) -> str | None:
        """Return the researcher's file that a path means, if the snapshot lacks that file."""
        if not (original := self._original(path)):
            return None
        if not is_pattern:
            return original if os.path.exists(original) else None  # noqa: PTH110
        pattern = os.path.relpath(original, self.code.origin)
        names = glob.iglob(pattern, root_dir=self.code.origin, recursive=True)  # noqa: PTH207
        found = (Path(os.path.normpath(Path(self.code.origin or "", name))) for name in names)
        declared = {*self.code.places.values()}
        return next((str(each) for each in found if each.is_file() and each not in declared), None)

    def _reads(self, event: str, path: str, flags: int) -> bool:
        """Record a file that the code makes, and return whether the event reads anything."""
        writes = event in ("os.mkdir", "os.rename") or flags & (os.O_WRONLY | os.O_RDWR)
        replaces = event == "os.rename" or flags & os.O_TRUNC
        if (writes or event == "sqlite3.connect") and (replaces or not Path(path).exists()):
            self.written.add(path)
            return not writes
        return not (event == "os.mkdir" or flags & os.O_WRONLY)

    def fault(self, event: str, args: tuple[Any, ...], callers: Sequence[str]) -> str | None:
        """Return why an event is refused. `callers` are the modules between it and the code."""
        if event in _GLOBS:
            folder, pattern = (args[2] or "", args[0]) if event == _GLOBS[0] else args
            name = Path(os.fsdecode(folder), "**" * event.endswith("rglob"), os.fsdecode(pattern))
            return _undeclared(self._left_out(os.path.realpath(name), is_pattern=True))
        name = args[event == "os.rename"]
        if isinstance(name, int):
            return None
        path = os.path.realpath(os.fsdecode("." if name is None else name))
        flags = args[2] if event == "open" else 0
        writes = event == "os.rename" or flags & (os.O_WRONLY | os.O_RDWR)
        if writes and os.path.relpath(path, self.folder) in self.code.files:
            return f"it writes to {Path(path).name}, which is in its key. Write to another file."
        if not self._reads(event, path, flags):
            return None
        if not (place := Path(path)).exists():
            return _undeclared(self._left_out(path))
        if event == "open" and not place.is_file():
            return None
        if any(caller.startswith(_IMPORTS) for caller in callers):
            is_own = event == "open" and all(
                each.startswith((*_IMPORTS, "importlib")) for each in callers
            )
            return self._import_fault(place) if is_own else None
        by_library = any(each.partition(".")[0] not in sys.stdlib_module_names for each in callers)
        return None if self.allows(path, by_library=by_library) else _undeclared(path)

    def _import_fault(self, file: Path) -> str | None:
        """Return why the code may not import this file, as after it has added to `sys.path`."""
        if file.parent.name == "__pycache__":
            file = file.parents[1] / f"{file.name.partition('.')[0]}.py"
        if not file.exists() or self.allows(str(file)):
            return None
        return (
            f"it imports {file}, which is in no key. Put that module beside the file or the study "
            "and name it in an `import` statement, or install it."
        )

    def check_strings(self, strings: Iterable[str], where: str) -> None:
        """Refuse the absolute path of an undeclared file, if the code has a native reader."""
        if NATIVE_READERS.isdisjoint(name.partition(".")[0] for name in self.code.libraries):
            return
        for text in (text for text in strings if text.startswith(("/", "~/")) and "\0" not in text):
            path = os.path.realpath(os.path.expanduser(text))  # noqa: PTH111
            # A short string such as "/" or "/home" is rarely meant as a folder of data.
            is_data = os.path.isfile(path) or (os.path.isdir(path) and path.count("/") > 1)  # noqa: PTH112, PTH113
            if is_data and not self.allows(path):
                raise CodeError(f"{where}: {_undeclared(path, 'names')}")

    def check_source(self) -> None:
        """Apply `check_strings` to the strings in the snapshot's modules."""
        for name in (name for name in self.code.files if name.endswith(".py")):
            try:
                tree = ast.parse(Path(self.folder, name).read_bytes())
            except (SyntaxError, ValueError):  # A data file need not be valid Python.
                continue
            for node in ast.walk(tree):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    self.check_strings([node.value], f"{shown_name(name)}, line {node.lineno}")


def _undeclared(path: str | None, verb: str = "reads") -> str | None:
    return path and (
        f"it {verb} {path}, which is in no key, so a change to it would leave old results in "
        "place. List it in `files`, and read it by the path that you list."
    )


GUARDS: dict[str, ReadGuard] = {}
"""The guard of each imported snapshot, by the name of its package."""


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS:
        return
    callers: list[str] = []
    frame: FrameType | None = sys._getframe().f_back
    while frame and not (module := str(frame.f_globals.get("__name__"))).startswith(PACKAGE):
        if module.startswith(_INTROSPECTION):
            return
        if not module.startswith("mixlab."):
            callers.append(module)
        elif event != READ and module != "mixlab.usercode.importer":
            return  # What mixlab reads for itself, as this module does, is in a step's key.
        frame = frame.f_back
    guard = frame and GUARDS.get(module.partition(".")[0])
    if frame and guard and (fault := guard.fault(event, args, callers)):
        code = frame.f_code
        where = place_in_code(module, code.co_filename, frame.f_lineno, code.co_name)
        refusal = CodeError(f"{where}: {fault}")
        for call in [*RUNNING]:
            call.refusal = call.refusal or refusal
        raise refusal


@cache
def install_audit_hook() -> None:
    """Add the hook once. It cannot be removed, so a process without such code never gets it."""
    sys.addaudithook(_audit)
