"""Parse a list or mapping that was saved in a table's cell, as JSON or as Python's repr."""

import ast
import json
import re
from contextlib import suppress

_PART = re.compile(
    r"""\s*('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|dtype=[^)]*|[][(){},:]|[^][(){},:\s'"]+|\S)"""
)
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class Cell(str):
    """The text of a table's cell, which may have had another type before it was saved."""

    __slots__ = ()


def _as_literal(printed: str) -> str:
    """Add the commas that NumPy omits between values, without which Python would join strings."""
    parts: list[str] = []
    for part in _PART.findall(printed):
        if part.startswith("dtype="):
            del parts[-1:]
        elif part != "array":
            follows_value = parts and parts[-1] not in "[({,:"
            parts += [",", part] if follows_value and part not in "])},:" else [part]
    return "".join(parts)


def parse_cell(value: object) -> object:
    """Return the list or mapping that a text spells, or else the value unchanged."""
    if not isinstance(value, str) or (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return value
    with suppress(*_PARSE_ERRORS):
        return json.loads(text)
    with suppress(*_PARSE_ERRORS):
        found = ast.literal_eval(_as_literal(text))
        if isinstance(found, list | dict) and not (isinstance(found, list) and ... in found):
            return found
    return value
