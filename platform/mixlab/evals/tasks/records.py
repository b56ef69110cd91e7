"""A task file's records, through the readers of corpora."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from mixlab.data.formats.delimited import MAX_TITLE, Header, delimited_rows, uses_quotes
from mixlab.data.formats.detect import JSONL_ENDINGS, TABLE_ENDINGS, detect_format
from mixlab.data.formats.json_text import is_json, json_values
from mixlab.data.reading.cells import Cell
from mixlab.data.reading.encoding import detect_encoding
from mixlab.data.reading.opening import DECOMPRESSION_ERRORS, LineReader, decompress, read_start
from mixlab.data.reading.partitions import partition_fields
from mixlab.data.reading.records import Record, RecordError
from mixlab.data.reading.settings import Reading
from mixlab.data.sources.locations import SourceFile
from mixlab.errors import InputError

MAX_BYTES = 200 * 10**6
_COMMENT = re.compile(r"#|//|/\*|<!--")

FindHeader = Callable[[str, str], Header]
"""Takes a table's start and its label."""


def read_content(file: SourceFile) -> IO[bytes]:
    """Decompressed, and in memory."""
    try:
        with file.path.open("rb") as raw:
            content = decompress(raw).read(MAX_BYTES + 1)
    except (*DECOMPRESSION_ERRORS, OSError) as error:
        raise InputError(f"{file.path} cannot be read ({error}). Copy it again.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{file.path} is over {MAX_BYTES // 10**6} MB. Take a sample of it.")
    return io.BytesIO(content)


def task_records(file: SourceFile, encoding: str, header: FindHeader) -> list[Record]:
    records, partitions = [], partition_fields(file.name)
    try:
        for record in _records(file, read_content(file), encoding, header):
            if isinstance(value := record.value, RecordError):
                cause = value.message.replace("the source's `encoding`", "the task's `encoding`")
                cause = cause.replace(", or set the source's `delimiter`", "")
                raise InputError(f"{file.path}, item {record.number} ({record.place}): {cause}")
            if partitions and isinstance(value, Mapping):
                record = record._replace(value={**partitions, **value})
            records.append(record)
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{file.path} cannot be read ({error}). Copy it again.") from None
    return _unwrapped(records)


def _records(
    file: SourceFile, stream: IO[bytes], encoding: str, find_header: FindHeader
) -> Iterator[Record]:
    label, start = str(file.path), read_start(stream)
    found = detect_format(file._replace(name=""), start, Reading(encoding=encoding), "data").format
    if found in ("parquet", "arrow"):
        from mixlab.data.formats import columnar

        read = columnar.parquet_rows if found == "parquet" else columnar.arrow_rows
        for record in read(stream, None, None, label, every_column=True):
            yield record._replace(value=_as_json(record.value))
        return
    if found in ("binary", "numpy", "tar", "warc", "index"):
        raise InputError(
            f"{label} is in no format that holds a task. Unpack it, or save it as JSON Lines, CSV "
            "or Parquet."
        )
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{label} is a Git LFS pointer. Run `git lfs pull` there.")
    encoding = detect_encoding(start, encoding)
    preview = start.decode(encoding, "replace")

    def lines() -> LineReader:
        stream.seek(0)
        return LineReader(stream, encoding, label, None, None)

    if is_json(preview) or not preview.strip():
        yield from json_values(lines(), None)
        return
    _refuse_preamble(file, preview)
    header = find_header(preview, label)
    quotes = header.delimiter != "\t" or uses_quotes(lines(), header)
    for record in delimited_rows(lines(), header, quotes=quotes):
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
