"""The source tree stays easy to find one's way in."""

import ast
import os
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import mixlab

MAX_MODULES = 20


@pytest.fixture(scope="module")
def modules():
    """Each source file's syntax tree, by dotted name. A package's name ends in `.__init__`."""
    package, trees = Path(mixlab.__file__).parent, {}
    for parent, folders, names in os.walk(package, followlinks=True):
        if Path(parent).name == "_infra":  # A checkout keeps its user's data below this folder.
            folders.clear()
        for path in (Path(parent, name) for name in names if name.endswith(".py")):
            name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            trees[name] = ast.parse(path.read_bytes())
    return trees


def imported_modules(tree, known):
    """Yield the known modules that the tree imports, also in functions and for type checking."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in known)
        elif isinstance(node, ast.ImportFrom) and node.module in known:
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in known else node.module


def test_no_modules_import_each_other(modules):
    trees = {name.removesuffix(".__init__"): tree for name, tree in modules.items()}
    imports = {name: set(imported_modules(tree, trees)) for name, tree in trees.items()}
    assert "mixlab.library" in imports["mixlab"]
    order = list(TopologicalSorter(imports).static_order())  # A cycle raises, and is named.
    assert set(order) == trees.keys()


def test_no_folder_has_too_many_modules(modules):
    counts = Counter(name.rpartition(".")[0] for name in modules)
    assert "mixlab.flows" in counts
    assert {folder: count for folder, count in counts.items() if count > MAX_MODULES} == {}


def test_no_class_name_is_defined_twice(modules):
    places = defaultdict(list)
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(name)
    assert "InputError" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
