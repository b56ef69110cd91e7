"""Read a small CSV or TSV of names and numbers, with a decimal point or a decimal comma."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mixlab.data.formats.delimited import find_header
from mixlab.data.reading.opening import open_content
from mixlab.data.sources.folders import refuse_special
from mixlab.errors import InputError

MAX_BYTES = 20 * 10**6
_LABELS = ("arm", "seed", "index", "id", "run", "run_id", "name", "mixture")
"""The columns that name the rows. An arm called `0.5` says nothing about the decimal mark."""
_MISSING = re.compile(
    r"|-+|[\u2013\u2014.?]|[-+]?(nan|inf|infinity)|<?n/?a>?|null|none|failed|diverged|#[\w/]+[!?]?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+(\{1}\d*)?"

Readings = dict[str, float]
"""A cell's value under each decimal mark with which it is a valid number."""


def name_key(name: str) -> str:
    """Return a key that ignores a name's case, its spacing and how its accents are encoded."""
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).casefold())
    return "".join(c for c in folded if not (c.isspace() or unicodedata.category(c) == "Cf"))


class FirstSpellings:
    """A mapping from each name to the spelling in which it was first seen."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        return self._first.setdefault(name_key(name), name)


@dataclass
class NumericTable:
    """The columns of a table as text, which `numbers` converts on request."""

    label: str
    columns: dict[str, list[str]]
    lines: list[int]
    """The line of each row in the file."""
    delimiter: str
    decimal: str | None = None
    """The decimal mark, if the user has named it."""

    @cached_property
    def _names(self) -> dict[str, str]:
        return {name_key(column): column for column in self.columns}

    def find(self, name: str) -> str | None:
        """Return the column with this name in any spelling, or None."""
        return self._names.get(name_key(name))

    def _readings(self, name: str) -> list[Readings] | None:
        """Return the readings of a column's cells, or None if the column is mostly text."""
        cells = self.columns[name]
        readings = [_parse_number(cell) for cell in cells]
        given = sum(not _is_missing(cell) for cell in cells)
        return readings if 2 * sum(map(bool, readings)) >= given else None

    @cached_property
    def _marks(self) -> set[str]:
        names = self.columns.keys() - set(map(self.find, _LABELS))
        return _marks_shown(cell for name in names for cell in self._readings(name) or ())

    def _mark(self, name: str, readings: Sequence[Readings]) -> str:
        """Return a column's decimal mark, or ask for `--decimal` if the file leaves it open."""
        cells = self.columns[name]
        doubtful = [n for n, each in enumerate(readings) if _is_ambiguous(each)]
        if not doubtful:
            return "."
        shown = self._marks if len(self._marks) < 2 else _marks_shown(readings)
        where = f"{self.label}, line {self.lines[doubtful[0]]}: {name} is {cells[doubtful[0]]!r}"
        if self.decimal and shown and self.decimal not in shown:
            raise InputError(
                f"{where}, and other numbers have the decimal mark {min(shown)!r}. Leave out "
                "--decimal, or write all numbers alike."
            )
        if self.decimal or len(shown) == 1:
            return self.decimal or min(shown)
        written = {mark for n in doubtful for mark in ".," if mark in cells[n]}
        if not self._marks:
            # Programs write 2.310, and spreadsheets use semicolons because the comma is taken.
            # With semicolons, only a 987 beside a 1.234 suggests a thousands separator.
            counts = self.delimiter == ";" and any(re.fullmatch(r"\d{3}", c) for c in cells)
            if written == {"."} and not counts:
                return "."
            if written == {","} and self.delimiter == ";":
                return ","
        small, large = sorted(readings[doubtful[0]].values(), key=abs)
        raise InputError(
            f"{where}, which may be {small:g} or {large:g}, and no other number settles it. Name "
            "the decimal mark: --decimal , or --decimal ."
        )

    def numbers(self, name: str) -> list[float] | None:
        """Return a column's numbers with NaN for missing ones, or None for a column of text."""
        if (readings := self._readings(name)) is None:
            return None
        for line, cell, each in zip(self.lines, self.columns[name], readings, strict=True):
            if not (each or _is_missing(cell)):
                raise InputError(
                    f"{self.label}, line {line}: {name} is {cell!r:.60}, which is not a number. "
                    "Mend it, or leave it empty."
                )
        mark = self._mark(name, readings)
        return [each.get(mark, min(each.values(), default=math.nan)) for each in readings]


def _text(path: Path) -> str:
    """Return a file's text, read as UTF-8, as its byte-order mark says, or else as Windows-1252."""
    from bs4 import UnicodeDammit

    refuse_special(path.expanduser())
    with open_content(path.expanduser(), MAX_BYTES) as stream:
        raw = stream.read() or b"\n"  # bs4 logs a warning for empty input.
    # Excel saves Western text as Windows-1252. A wrong guess changes no number.
    text = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path} is not text. Save it as CSV in UTF-8.")
    return text


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Return the rows that are not blank, each with the line on which it ends."""
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = []
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            rows.append((reader.line_num, cells))
    return rows


def read_numeric_table(
    path: Path, required: Sequence[str] = (), decimal: str | None = None
) -> NumericTable:
    """Read a table that has the `required` columns, which are given in lower case.

    A first column without a name is called `index`.
    """
    text = _text(path)
    header = find_header(text, lambda cells: set(map(name_key, cells)) >= set(required), None)
    delimiter, first_line = (header.delimiter, header.line) if header else (",", 1)
    try:
        below_title = [row for row in _rows(text, delimiter) if row[0] >= first_line]
        (_, names), *rows = below_title or [(0, [])]
    except csv.Error as error:
        raise InputError(f"{path}: a quoted cell is not closed properly ({error}).") from None
    if missing := [name for name in required if name not in map(name_key, names)]:
        raise InputError(
            f"{path} has no column `{missing[0]}`. Its first row is {names[:8]!a:.200}. Add a "
            f"header with {' and '.join(f'`{name}`' for name in required)}."
        )
    keys = [name_key(name) for name in names]
    # Joined files repeat the header.
    rows = [row for row in rows if list(map(name_key, row[1])) != keys]
    if not rows:
        raise InputError(f"{path} has no rows under its header. Add some, or name another file.")
    names = [names[0] or "index", *names[1:]]
    seen: dict[str, str] = {}
    for name in filter(None, names):
        if (first := seen.get(key := name_key(name))) is not None:
            both = repr(name) if first == name else f"{first!r} and {name!r}"
            raise InputError(f"{path}: two columns are called {both}. Rename one, or join them.")
        seen[key] = name
    least = max(place for place, name in enumerate(names, 1) if name)
    for line, cells in rows:
        if len(cells) < least or any(cells[least:]):
            raise InputError(
                f"{path}, line {line}: the row has {len(cells)} cell(s) and the header {least}. "
                f"Put quotes around a cell that holds {delimiter!r}, and leave no cell out."
            )
    columns = {name: [cells[n] for _, cells in rows] for n, name in enumerate(names) if name}
    return NumericTable(str(path), columns, [line for line, _ in rows], delimiter, decimal)


def _is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.replace("\u2212", "-")))


def _parse_number(cell: str) -> Readings:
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


def _is_ambiguous(readings: Readings) -> bool:
    """Return whether the decimal mark changes the value, as for `2,310` but not for `0,41`."""
    return len(set(readings.values())) > 1


def _marks_shown(cells: Iterable[Readings]) -> set[str]:
    """Return the decimal marks of the cells that can be read in only one way."""
    return {mark for readings in cells if len(readings) == 1 for mark in readings}
