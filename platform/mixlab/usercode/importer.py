"""Import a snapshot as a package of its own, which is named by the snapshot's digest.

Two studies, or two versions of one file, therefore never share a module in a long-lived process.
`sys.path` stays as it is: the code's own `import helpers` is redirected into its package.
"""

import builtins
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path, PurePosixPath
from types import CodeType, ModuleType
from typing import Any

from mixlab.files import json_digest
from mixlab.home_folder import home_path
from mixlab.plugin_source import module_place, uninstalled_digest
from mixlab.usercode.calls import CodeCall
from mixlab.usercode.errors import PACKAGE, CodeError, locate_errors, shown_name
from mixlab.usercode.reads import GUARDS, ReadGuard, install_audit_hook
from mixlab.usercode.snapshot import Code
from mixlab.variables import variables


@dataclass
class ImportedCode:
    """A snapshot as this process has imported it."""

    code: Code
    folder: Path
    key: str
    """The digest for steps' keys. It also covers libraries that are edited in place, which are no
    part of the snapshot."""
    classes: list[Any] = field(default_factory=list)
    """The classes of methods that the code has defined."""

    @property
    def package(self) -> str:
        return PACKAGE + self.code.digest

    @property
    def guard(self) -> ReadGuard:
        return GUARDS[self.package]

    @cached_property
    def working_folder(self) -> str:
        return str(self.folder / self.code.start)

    @cached_property
    def module(self) -> ModuleType:
        return import_module(f"{self.package}.{PurePosixPath(self.code.entry).stem}")

    def file_of(self, cls: type) -> str:
        """Return the name of the file that defines one of the classes."""
        return Path(sys.modules[cls.__module__].__file__ or "").relative_to(self.folder).as_posix()

    def redirected_import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level or (top := name.partition(".")[0]) not in self.code.modules:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]


_IMPORTED: dict[str, ImportedCode] = {}
_LOCK = threading.RLock()


def owner_of(module: str) -> ImportedCode | None:
    """Return the snapshot that a module belongs to, if it belongs to one."""
    return _IMPORTED.get(module.partition(".")[0])


class _SnapshotLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Compile the source, since no digest would vouch for cached bytecode."""
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        owner = _IMPORTED[self.name.partition(".")[0]]
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": owner.redirected_import}
        super().exec_module(module)


class _SnapshotFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (owner := owner_of(name)):
            return None
        if folder := owner.code.modules.get(name.partition(".")[2]):
            path = [str(owner.folder / folder)]
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _SnapshotLoader(name, spec.origin)
        return spec


def _forget(package: str) -> None:
    _IMPORTED.pop(package, None)
    for name in [name for name in [*sys.modules] if name.partition(".")[0] == package]:
        del sys.modules[name]


def import_code(code: Code) -> ImportedCode:
    """Run a snapshot's file, unless this process has already. The caller must trust the code."""
    package = PACKAGE + code.digest
    with _LOCK:
        if home_path() != Path(variables().home).expanduser():
            os.environ["MIXLAB_HOME"] = str(home_path())  # The code runs in another directory.
        if (
            (known := _IMPORTED.get(package))
            and known.folder == code.folder
            and code.folder.is_dir()
        ):
            known.code = known.guard.code = code  # Its store and places are the latest study's.
            return known
        _forget(package)
        code.unpack()
        invalidate_caches()
        if _SnapshotFinder not in sys.meta_path:
            sys.meta_path.insert(0, _SnapshotFinder)
        edited = {name: digest for name in code.libraries if (digest := uninstalled_digest(name))}
        key = json_digest([code.digest, [*edited.values()]])[:32] if edited else code.digest
        libraries = [os.path.realpath(module_place(name)) for name in edited]
        GUARDS[package] = ReadGuard(code, os.path.realpath(code.folder), libraries)
        install_audit_hook()
        imported = _IMPORTED[package] = ImportedCode(code, code.folder, key)
        sys.modules[package] = module_from_spec(ModuleSpec(package, None, is_package=True))
        try:
            imported.guard.check_source()
            with locate_errors(), CodeCall(imported.working_folder):
                _ = imported.module
        except BaseException as error:
            _forget(package)
            if isinstance(error, SyntaxError):  # Only the compiler finds some, as a stray `return`.
                where = f"{shown_name(code.entry)}, line {error.lineno}"
                raise CodeError(f"{where}: SyntaxError: {error.msg}.") from None
            raise
        return imported
