"""Read every string in a task file or an opt-out list, whatever its fields are called."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from itertools import filterfalse

from mixlab.data.formats.delimited import DELIMITERS, MAX_TITLE, find_header
from mixlab.data.formats.detect import TABLE_ENDINGS, describes_data
from mixlab.data.formats.json_text import is_json
from mixlab.data.reading.opening import detect_encoding, open_content, read_start
from mixlab.data.reading.record_file import RecordFile, read_records
from mixlab.data.reading.records import Record, RecordError, has_surrogate
from mixlab.data.sources.locations import SourceFile, content_digest
from mixlab.errors import InputError
from mixlab.files import json_digest


def _strings_within(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings_within(item)


def _delimiter(file: SourceFile, preview: str) -> str | None:
    """Return a table's delimiter, or None for lines of text, in which only tabs divide cells."""
    if is_json(preview) or "\0" in preview:
        return None
    header = find_header(preview, lambda names: True, None)  # The columns may have any names.
    if file.ending in TABLE_ENDINGS:
        return header.delimiter if header else _first_line_delimiter(file, preview)
    if header is None or header.delimiter == "\t" or header.is_spaced:
        return None
    rows = list(filter(str.strip, preview.splitlines()[header.line - 1 :][:MAX_TITLE]))
    is_even = all(row.count(header.delimiter) >= len(header.names) - 1 for row in rows)
    return header.delimiter if is_even and rows[1:] and " " not in header.names[0] else None


def _first_line_delimiter(file: SourceFile, preview: str) -> str | None:
    return max(DELIMITERS, key=preview.partition("\n")[0].count) if file.ending == ".csv" else None


def list_digest(files: Sequence[SourceFile]) -> str:
    """Return a digest of the files, and of each delimiter that the first release missed."""
    missed = {}
    for file in filterfalse(describes_data, files):
        with open_content(file.path) as stream:
            start = read_start(stream)
        preview = start.decode(detect_encoding(start), "replace")
        former = _first_line_delimiter(file, preview) or "\t"
        if (delimiter := _delimiter(file, preview)) not in (None, former):
            missed[file.name] = delimiter
    return json_digest([content_digest(files), missed]) if missed else content_digest(files)


def _read_rows(opened: RecordFile) -> Iterator[Record]:
    lines, delimiter = opened.lines(), _delimiter(opened.file, opened.preview)
    rows: Iterator[list[str]] = (line.split("\t") for line in lines)
    if delimiter and (delimiter != "\t" or opened.file.ending == ".csv"):
        rows = csv.reader(lines, delimiter=delimiter)
    for row in rows:
        wrong = any(has_surrogate(cell) or "\0" in cell for cell in row)
        value = RecordError("this is not UTF-8 text. Save it as UTF-8.") if wrong else row
        yield Record(lines.number, f"line {lines.number}", value)


def read_strings(files: Sequence[SourceFile]) -> Iterator[str]:
    """Yield each line of a text file, each cell of a table, and each string of a record."""
    for file in filterfalse(describes_data, files):
        for _, place, value in read_records(file, _read_rows):
            if isinstance(value, RecordError):
                raise InputError(f"{file.path}, {place}: {value.message}")
            yield from _strings_within(value)
