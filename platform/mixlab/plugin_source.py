"""Computes the digest of a plug-in's source code, which goes into the keys of its steps.

It covers the class's module, the modules that this imports from its own package or distribution or
from outside the installed libraries, and the data files that lie among its package's modules.
"""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import packages_distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path

from mixlab.files import file_digest, json_digest

_distributions = cache(packages_distributions)


def _file_of(module: str) -> Path | None:
    """Return the module's file without importing it."""
    top, *rest = module.split(".")
    loaded = getattr(sys.modules.get(top), "__spec__", None)
    spec = loaded if top in sys.modules else find_spec(top)
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


def _imports(module: str, file: Path) -> Iterator[str]:
    """Yield what the file imports, also inside functions, and each name that may be a submodule."""
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    yield package
    yield module.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _is_installed(file: Path) -> bool:
    libraries = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return "site-packages" in file.parts or any(map(file.is_relative_to, libraries))


@cache
def uninstalled_digest(name: str) -> str | None:
    """Return the digest of an imported name's module, if that is edited in place.

    The result is kept, since a process also keeps the module as it first imported it.
    """
    modules = () if name.partition(".")[0] == "mixlab" else (name, name.rpartition(".")[0])
    edited = [each for each in modules if each and (f := _file_of(each)) and not _is_installed(f)]
    return json_digest([*map(source_digest, edited)]) if edited else None


def module_place(name: str) -> Path:
    """Return the file or the outermost package folder from which a module is imported."""
    parts = name.split(".")
    names = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    file = next(filter(None, map(_file_of, names)))
    return file.parent if file.stem == "__init__" else file


def source_digest(module: str) -> str:
    owners, own = _distributions(), module.partition(".")[0]

    def is_own(name: str, file: Path) -> bool:
        top = name.partition(".")[0]
        together = top == own or set(owners.get(top, ())) & set(owners.get(own, ()))
        return top != "mixlab" and bool(together or not _is_installed(file))

    todo, digests = [module], {}
    for name in todo:
        known = getattr(sys.modules.get(name), "__file__", None)
        if not (file := Path(known) if known else _file_of(name)) or not is_own(name, file):
            continue
        digests[name] = file_digest(file)
        todo += [each for each in dict.fromkeys(_imports(name, file)) if each and each not in todo]
        for data in file.parent.iterdir() if file.stem == "__init__" else ():
            if data.is_file() and data.suffix not in (".py", ".pyc") and data.name[0] != ".":
                digests[f"{name}/{data.name}"] = file_digest(data)
    return json_digest(digests)[:16]
