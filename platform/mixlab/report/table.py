"""Defines the table that is rendered as HTML, Markdown, CSV, LaTeX or terminal text."""

from collections.abc import Sequence
from typing import NamedTuple

Cell = str | float | None


class Table(NamedTuple):
    title: str
    note: str
    columns: Sequence[str]
    """The columns' names. One that starts with > marks a right-aligned column of numbers."""
    rows: Sequence[Sequence[Cell]]

    @property
    def names(self) -> list[str]:
        return [column.removeprefix(">") for column in self.columns]

    @property
    def texts(self) -> list[list[str]]:
        return [[format_cell(cell) for cell in row] for row in self.rows]

    def where(self, column: str, values: Sequence[str]) -> "Table":
        """Return the table with only the rows that have one of these values in the column."""
        place, wanted = self.names.index(column), set(values)
        return self._replace(rows=[row for row in self.rows if row[place] in wanted])

    def without(self, column: str) -> "Table":
        return self._only([n for n, name in enumerate(self.names) if name != column])

    def without_blanks(self) -> "Table":
        """Return the table without its empty columns."""
        places = range(len(self.columns))
        return self._only([n for n in places if any(r[n] not in (None, "") for r in self.rows)])

    def _only(self, kept: Sequence[int]) -> "Table":
        rows = [[row[n] for n in kept] for row in self.rows]
        return self._replace(columns=[self.columns[n] for n in kept], rows=rows)


def format_cell(cell: Cell) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, int) or abs(cell) >= 1000:
        return f"{cell:,.0f}"
    return f"{cell:.1e}" if 0 < abs(cell) < 5e-5 else f"{cell:.4f}"
