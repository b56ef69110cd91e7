"""A task file's records, through the readers of corpora."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from mixlab.data.formats.delimited import MAX_TITLE, Header, delimited_rows, uses_quotes
from mixlab.data.formats.detect import JSONL_ENDINGS, TABLE_ENDINGS
from mixlab.data.formats.json_text import is_json
from mixlab.data.reading.cells import Cell
from mixlab.data.reading.record_file import RecordFile, read_records
from mixlab.data.reading.records import Record, RecordError
from mixlab.data.reading.splits import partition_fields
from mixlab.data.sources.locations import SourceFile
from mixlab.errors import InputError

MAX_BYTES = 200 * 10**6
_COMMENT = re.compile(r"#|//|/\*|<!--")

FindHeader = Callable[[str, str], Header]
"""Takes a table's start and its label."""


def task_records(file: SourceFile, encoding: str, header: FindHeader) -> list[Record]:
    """Return a task file's records, refusing the first that is malformed."""
    records, partitions = [], partition_fields(file.name)
    read_table = partial(_read_table, find_header=header)
    for record in read_records(file, read_table, encoding=encoding, max_bytes=MAX_BYTES):
        if isinstance(value := record.value, RecordError):
            cause = value.message.replace("the source's `encoding`", "the task's `encoding`")
            cause = cause.replace(", or set the source's `delimiter`", "")
            raise InputError(f"{file.path}, item {record.number} ({record.place}): {cause}")
        if record.place.startswith("row"):  # Only Parquet and Arrow count in rows.
            value = _as_json(value)
        if partitions and isinstance(value, Mapping):
            value = {**partitions, **value}
        records.append(record._replace(value=value))
    return _unwrapped(records)


def _read_table(opened: RecordFile, find_header: FindHeader) -> Iterator[Record]:
    if opened.format != "text":
        raise InputError(
            f"{opened.label} is in no format that holds a task. Unpack it, or save it as JSON "
            "Lines, CSV or Parquet, with any text in UTF-8."
        )
    if opened.preview.startswith("version https://git-lfs"):
        raise InputError(f"{opened.label} is a Git LFS pointer. Run `git lfs pull` there.")
    if "\0" in opened.preview[:2]:
        raise InputError(f"{opened.label} is not UTF-8 text. Save it as UTF-8.")
    _refuse_preamble(opened.file, opened.preview)
    header = find_header(opened.preview, opened.label)
    quotes = header.delimiter != "\t" or uses_quotes(opened.lines(), header)
    for record in delimited_rows(opened.lines(), header, quotes=quotes):
        if isinstance(row := record.value, dict):
            record = record._replace(value={name: Cell(cell) for name, cell in row.items()})
        yield record


def _refuse_preamble(file: SourceFile, preview: str) -> None:
    """JSON below other text would be taken for a table, and refused for lacking a header."""
    lines = [line.strip() for line in re.split("\r\n?|\n", preview)[: 4 * MAX_TITLE]]
    number, first = next(((n, line) for n, line in enumerate(lines, 1) if line), (0, ""))
    what = "a Markdown fence" if first.startswith(("```", "~~~")) else None
    what = what or ("a comment" if _COMMENT.match(first) else None)
    if file.ending in TABLE_ENDINGS or not (what or file.ending in (*JSONL_ENDINGS, ".json")):
        return
    starts = (n for n in range(number, len(lines)) if lines[n] and is_json("".join(lines[n:])))
    if start := next(starts, None):
        raise InputError(
            f"{file.path}, line {number}: {first[:40]!r} is {what or 'text'}, and no JSON. Remove "
            f"all that is above line {start + 1}, and any that follows the last item."
        )


def _as_json(value: Any) -> Any:
    """A table with a schema has a null wherever one record lacked a key that another had."""
    if isinstance(value, dict):
        return {name: _as_json(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, bytes) and b"\0" not in value:
        return text if "\ufffd" not in (text := value.decode(errors="replace")) else value
    return [*map(_as_json, value)] if isinstance(value, list) else value


def _unwrapped(records: list[Record]) -> list[Record]:
    """The records of `{"data": [...]}`."""
    only = records[0].value if len(records) == 1 else None
    if isinstance(only, Mapping) and "examples" not in only:
        lists = [
            v for v in only.values() if isinstance(v, list) and v and isinstance(v[0], Mapping)
        ]
        if len(lists) == 1:
            return [Record(number, "", value) for number, value in enumerate(lists[0], 1)]
    return records
