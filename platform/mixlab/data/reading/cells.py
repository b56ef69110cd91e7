"""A list or a mapping in a table's cell: as JSON, or as Python, pandas and NumPy print it."""

import ast
import json
import re
from contextlib import suppress

_PART = re.compile(
    r"""\s*('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|dtype=[^)]*|[][(){},:]|[^][(){},:\s'"]+|\S)"""
)
_FAULTS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class Cell(str):
    """A table's text, which may have been a value of another type before it was saved."""

    __slots__ = ()


def _as_literal(printed: str) -> str:
    """NumPy puts no commas between values, so that Python would join its strings into one."""
    parts: list[str] = []
    for part in _PART.findall(printed):
        if part.startswith("dtype="):
            del parts[-1:]
        elif part != "array":
            follows_value = parts and parts[-1] not in "[({,:"
            parts += [",", part] if follows_value and part not in "])},:" else [part]
    return "".join(parts)


def parse_cell(value: object) -> object:
    """The list or mapping that a text spells, or else the value itself."""
    if not isinstance(value, str) or (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return value
    with suppress(*_FAULTS):
        return json.loads(text)
    with suppress(*_FAULTS):
        found = ast.literal_eval(_as_literal(text))
        if isinstance(found, list | dict) and not (isinstance(found, list) and ... in found):
            return found
    return value
