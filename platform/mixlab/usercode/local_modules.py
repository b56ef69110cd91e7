"""Find the modules that a file imports from beside it, by reading them and running nothing."""

import ast
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import NamedTuple

from mixlab.usercode.errors import CodeError


class LocalModules(NamedTuple):
    files: dict[Path, Path]
    """The kept copy of each module, by its original path."""
    names: dict[str, Path]
    """The folder in which each top-level name was found."""
    others: set[str]
    """The imported modules that are not local."""


def _imports(source: Path, label: str, package: Sequence[str]) -> Iterator[list[str]]:
    """Yield what a file imports, also inside functions, and each name that may be a submodule."""
    try:
        text = decode_source(source.read_bytes())
    except (SyntaxError, UnicodeDecodeError):
        raise CodeError(f"{label} is not in UTF-8, which Python needs. Save it as that.") from None
    try:
        tree = ast.parse(text, label)
    except (SyntaxError, ValueError) as error:
        line, why = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise CodeError(f"{label}, line {line}: SyntaxError: {why}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package) + 1:
            above = package[: len(package) + 1 - node.level] if node.level else ()
            base = [*above, *(node.module.split(".") if node.module else ())]
            yield from ([*base, alias.name] for alias in node.names)


def _module_file(place: Path) -> Path | None:
    files = (place / "__init__.py", place.with_name(f"{place.name}.py"))
    return next((file for file in files if file.is_file()), None)


def _folder_of(name: str, folders: Sequence[Path]) -> Path | None:
    """Return the folder from which a script would import this top-level name, if any."""
    if name == "mixlab" or name in sys.builtin_module_names:
        return None
    if found := next((folder for folder in folders if _module_file(folder / name)), None):
        return found
    # A folder without __init__.py, such as datasets/, hides no installed package.
    found = next((folder for folder in folders if (folder / name).is_dir()), None)
    return None if found and (spec := find_spec(name)) and spec.origin else found


def find_local_modules(
    entry: Path, folders: Sequence[Path], keep: Callable[[Path], Path]
) -> LocalModules:
    """Follow the imports from `entry` through `folders`. `keep` copies a module, or refuses it."""
    found = LocalModules({entry: keep(entry)}, {entry.stem: entry.parent}, set())
    todo: list[tuple[Path, Sequence[str]]] = [(entry, ())]
    for file, package in todo:
        for parts in _imports(found.files[file], "/".join([*package, file.name]), package):
            if not (folder := _folder_of(parts[0], folders)):
                found.others.add(".".join(parts))
                continue
            for end in range(1, len(parts) + 1):
                if module := _module_file(folder.joinpath(*parts[:end])):
                    found.names[parts[0]] = folder
                    if module not in found.files:
                        found.files[module] = keep(module)
                        todo.append((module, module.parent.relative_to(folder).parts))
    return found
