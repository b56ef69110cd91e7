"""The code that settings may name while one study is loaded, planned or run, or one model is read.

Outside every scope, settings that name code are refused. So whatever only reads stored results
cannot import anything.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from mixlab.usercode.errors import CodeError, UntrustedCodeError, locate_errors
from mixlab.usercode.locations import CodeFinder
from mixlab.usercode.snapshot import DIGEST, Code
from mixlab.usercode.trust import is_trusted, mark_trusted


@dataclass
class CodeScope:
    finder: CodeFinder | None = None
    """Finds the files that a study names. Without it, settings may name no file."""
    stored: Literal["none", "trusted", "any"] = "none"
    """Which stored code may be imported. `trusted` is what this home ran from a local study."""
    exported: Path | None = None
    """A folder of an exported model that may hold its code."""
    plugins: list[Code] = field(default_factory=list)
    """The files whose kinds are known by name."""
    _taken: dict[tuple[str, ...], Code] = field(default_factory=dict)
    """The snapshots by their file and data, so that all arms see one version of a file."""
    _opened: dict[str, Code] = field(default_factory=dict)
    _listed: dict[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of_files(cls, paths: Sequence[Path], files: Sequence[str] = ()) -> Self:
        """Return a scope with these files as plug-ins, which the user has named in a command."""
        scope = cls(CodeFinder(Path.cwd()), "trusted")
        for path in paths:
            scope.add_plugin(str(path), files)
        return scope

    @property
    def snapshots(self) -> list[Code]:
        """Return all code that has been named in this scope."""
        return list(dict.fromkeys([*self._taken.values(), *self._opened.values()]))

    @property
    def store_keys(self) -> set[str]:
        """Return the keys under which the store holds the snapshots and their files."""
        return {key for code in self.snapshots for key in (code.digest, *code.files.values())}

    @property
    def plugin_paths(self) -> dict[str, Code]:
        """Return the plug-ins by the paths that name them."""
        return dict(zip(self._listed, self.plugins, strict=True))

    def add_plugin(self, path: str, files: Sequence[str]) -> None:
        if os.path.normpath(path) in self._listed:
            raise CodeError(f"'{path}' is listed twice. Keep one.")
        self.plugins.append(self.snapshot(path, files))
        self._listed[os.path.normpath(path)] = files

    def snapshot(self, path: str, files: Sequence[str]) -> Code:
        """Return a file's snapshot, with these data files and any that it has as a plug-in."""
        if self.finder is None:
            raise UntrustedCodeError(
                f"'{path}' is code, which has not been allowed to run here. A study of your own "
                "may name it, and one from someone else needs --trust-code."
            )
        name = os.path.normpath(path)
        key = (name, *sorted({*files, *self._listed.get(name, ())}))
        if key not in self._taken:
            self._taken[key] = self.finder.snapshot(path, key[1:])
        return self._taken[key]

    def find(self, digest: object, kind: str) -> Code:
        """Return the snapshot that stored settings name, if it may run."""
        if not (isinstance(digest, str) and DIGEST.fullmatch(digest)):
            raise CodeError(f"'{kind}' has no valid `code_digest`. Remove that key.")
        if known := next((code for code in self.snapshots if code.digest == digest), None):
            return known
        if self.stored != "any" and not (self.stored == "trusted" and is_trusted(digest)):
            remedy = "List that version of its file in `plugins`."
            if self.finder is None:
                remedy = "If you trust its author, pass --trust-code (trust_code=True in Python)."
            raise UntrustedCodeError(
                f"'{kind}' is defined by the code {digest}, which has not been allowed to run "
                f"here. {remedy}"
            )
        if self.exported and (self.exported / f"{digest}.json").is_file():
            return self._opened.setdefault(digest, Code.exported(self.exported, digest))
        return self._opened.setdefault(digest, Code.stored(digest))

    def save(self, *, trusted: bool) -> None:
        """Store the code of a study that is about to run, and record if its user started it."""
        for code in self.snapshots:
            code.save()
            if trusted:
                mark_trusted(code.digest)

    def describe(self) -> list[dict[str, Any]]:
        """List the files that the study names, and their paths from its file, for its record."""
        folder = self.finder.folder if self.finder else Path()
        return [
            {"digest": code.digest, "entry": code.entry, "files": code.files}
            | {"places": {n: os.path.relpath(path, folder) for n, path in code.places.items()}}
            for code in dict.fromkeys(self._taken.values())
        ]

    def describe_stored(self) -> list[dict[str, Any]]:
        """List the code that only stored settings name, as those of a run in `model.from` do."""
        return [{"digest": code.digest, "files": code.files} for code in self._opened.values()]

    @contextmanager
    def active(self) -> Iterator[Self]:
        """Use this scope in the block, and report errors in its code by file and line."""
        token = _ACTIVE.set(self)
        try:
            with locate_errors():
                yield self
        finally:
            _ACTIVE.reset(token)


_ACTIVE: ContextVar[CodeScope | None] = ContextVar("code scope", default=None)


def active_scope() -> CodeScope:
    return _ACTIVE.get() or CodeScope()


def stored_code(*, trust: bool, exported: Path | None = None) -> AbstractContextManager[CodeScope]:
    """Let the block import the stored code that this home trusts, or with `trust` any."""
    return CodeScope(None, "any" if trust else "trusted", exported).active()
