"""Numbers in a table's cells, written with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable

_MISSING = re.compile(
    r"|-+|[\u2013\u2014.?]|[-+]?(nan|inf|infinity)|<?n/?a>?|null|none|failed|diverged|#[\w/]+[!?]?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+(\{1}\d*)?"

Readings = dict[str, float]
"""A cell's value under each decimal mark that makes it a number."""


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.replace("\u2212", "-")))


def parse_number(cell: str) -> Readings:
    cell = re.sub(r"(?<=\d)\s(?=\d{3}|%)", "", cell).replace("\u2212", "-")
    readings = {}
    for mark, group in ((".", ","), (",", ".")):
        text = cell.removesuffix("%")
        if group in text:
            if not re.fullmatch(_GROUPED.format(group, mark), text):
                continue
            text = text.replace(group, "")
        if _NUMBER.fullmatch(text := text.replace(mark, ".")):
            readings[mark] = float(text) / (100 if cell.endswith("%") else 1)
    return readings


def is_ambiguous(readings: Readings) -> bool:
    """`2,310` and `2.310` are, and `0,41` and `17` are not."""
    return len(set(readings.values())) > 1


def marks_shown(cells: Iterable[Readings]) -> set[str]:
    """The decimal marks of the cells that can be read in only one way."""
    return {mark for readings in cells if len(readings) == 1 for mark in readings}
