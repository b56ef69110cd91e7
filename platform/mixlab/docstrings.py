"""Read the docstrings under the fields of settings classes, for the docs and for JSON schemas.

pydantic can read them as each class is defined, but that makes every process start a second later.
"""

import ast
import inspect
from contextlib import suppress
from functools import cache
from itertools import pairwise
from textwrap import dedent

from pydantic import BaseModel


@cache
def field_descriptions(cls: type[BaseModel]) -> dict[str, str]:
    """Return the docstring of each field that has one, from the class that declares the field."""
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__[: cls.__mro__.index(BaseModel)]):
        declared = inspect.get_annotations(base)
        found = {name: text for name, text in found.items() if name not in declared}
        found |= _own_docstrings(base)
    return {name: text for name, text in found.items() if name in cls.model_fields}


@cache
def _own_docstrings(cls: type) -> dict[str, str]:
    found = {}
    with suppress(OSError, TypeError):  # A class that was typed into a prompt has no source.
        (definition,) = ast.parse(dedent(inspect.getsource(cls))).body
        for pair in pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = inspect.cleandoc(text)
    return found
