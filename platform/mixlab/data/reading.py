"""Streams documents out of JSON Lines and text files, plain or gzipped."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from mixlab.data.encoding import detect_encoding
from mixlab.data.sources import Reading, SourceFile
from mixlab.errors import InputError, hint

MAX_DOCUMENT = 128 * 10**6  # characters

_TEXT_FIELDS = ("text", "content")
_TABLES = (".json", ".csv", ".tsv")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Skipping these as binary would silently leave out part of a corpus.
_UNREADABLE = {
    b"PAR1\x15": "Parquet",
    b"ARROW1\0\0": "Arrow",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\0": "xz",
    **{b"BZh%d1AY&SY" % level: "bzip2" for level in range(1, 10)},
}


class Document(NamedTuple):
    id: str
    text: str


def ending(file: SourceFile) -> str:
    """The part of a file's name that says how to read it, such as `.jsonl`."""
    return Path(file.path.name.lower().removesuffix(".gz")).suffix


class Reader:
    """Iterates over a source's documents, and counts what it passes over."""

    def __init__(self, files: Sequence[SourceFile], settings: Reading) -> None:
        self.files, self.settings = files, settings
        self.skipped: Counter[str] = Counter()
        self._only_tables = all(ending(file) in _TABLES for file in files)
        self._finished_bytes = 0
        self._raw: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        """How far into the files, as they lie on disk, reading has come."""
        return self._finished_bytes + (self._raw.tell() if self._raw else 0)

    def __iter__(self) -> Iterator[Document]:
        for file in self.files:
            try:
                with file.path.open("rb") as raw:
                    self._raw = raw
                    for document in self._documents(file, raw):
                        if document.text:
                            yield document
                        else:
                            self.skipped["empty"] += 1
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise InputError(
                    f"{file.path} is a cut or damaged gzip file ({error}). Copy it again."
                ) from None
            except UnicodeError:
                raise self._wrong_encoding(str(file.path)) from None
            except OSError as error:
                raise InputError(f"{file.path} cannot be read: {error.strerror}.") from None
            finally:
                self._raw = None
            self._finished_bytes += file.size

    def _documents(self, file: SourceFile, raw: io.BufferedReader) -> Iterator[Document]:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        start = stream.read(8192)
        stream.seek(0)
        for magic, name in _UNREADABLE.items():
            if start.startswith(magic):
                raise InputError(
                    f"{file.path} is in the {name} format, which mixlab does not read. "
                    "Convert it to JSON Lines, plain or gzipped."
                )
        encoding = detect_encoding(start, self.settings.encoding)
        preview = start.decode(encoding, errors="replace")
        # Undecodable bytes become surrogates, which lets the error name their line.
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline=None)
        try:
            if self._holds_records(file, preview):
                yield from self._records(file, text)
            elif "\0" not in preview:
                yield self._whole(file, text)
            elif file.name:
                self.skipped["binary"] += 1
            else:
                raise InputError(f"{file.path} is a binary file. Name JSON Lines or text instead.")
        finally:
            text.detach()

    def _holds_records(self, file: SourceFile, preview: str) -> bool:
        if self.settings.format != "auto":
            return self.settings.format == "jsonl"
        if ending(file) in (".jsonl", ".ndjson"):
            return True
        # JSON Lines also go by .json, .txt or no ending. Their first line gives them away.
        first, _, rest = preview.lstrip().partition("\n")
        fields = [self.settings.field] if self.settings.field else _TEXT_FIELDS
        names_text = any(f'"{field}"'.lower() in first.lower() for field in fields)
        if first.startswith('{"') and (names_text or rest.lstrip().startswith('{"')):
            return True
        if self._only_tables:
            if first.startswith("{") and first.rstrip() != "{":
                return True
            raise InputError(
                f"{file.path} is not JSON Lines, which has one object on each line. Convert it, "
                "or set `format: text` to read the whole file as one document."
            )
        return False

    def _whole(self, file: SourceFile, stream: IO[str]) -> Document:
        text = stream.read(MAX_DOCUMENT + 1)
        if len(text) > MAX_DOCUMENT:
            raise _too_long(str(file.path))
        if not text.isascii() and (bad := _SURROGATE.search(text)):
            line = text.count("\n", 0, bad.start()) + 1
            raise self._wrong_encoding(f"{file.path}, line {line}")
        return Document(file.name or "1", text)

    def _records(self, file: SourceFile, stream: IO[str]) -> Iterator[Document]:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_DOCUMENT + 1), ""), 1):
            place = f"{file.path}, line {number}"
            if len(line) > MAX_DOCUMENT:
                raise _too_long(place)
            if not line.isascii() and _SURROGATE.search(line):
                raise self._wrong_encoding(place)
            line = line.lstrip("\ufeff")  # files joined with `cat` keep their byte-order marks
            if not line.strip():
                continue
            record = _parse(line, place)
            own_id = record.get("id")
            name = str(own_id) if isinstance(own_id, str | int) else str(number)
            document = Document(
                f"{file.name}:{name}" if file.name else name, self._text(record, place)
            )
            if any(not part.isascii() and _SURROGATE.search(part) for part in document):
                raise InputError(
                    f"{place}: a \\u escape is half of a surrogate pair, which is not text. "
                    "Mend or remove the line."
                )
            yield document

    def _text(self, record: dict[str, Any], place: str) -> str:
        field = self.settings.field
        if field is None:
            found = [key for key in record if key.lower() in _TEXT_FIELDS]
            if len(found) != 1:
                raise InputError(
                    f"{place}: cannot tell which of the keys ({', '.join(record)}) holds the text. "
                    "Name it with the source's `field`, or set `format: text` to read whole files."
                )
            field = found[0]
        if field not in record:
            raise InputError(f"{place}: the `field` '{field}' is missing. {hint(field, record)}")
        text = record[field]
        if not isinstance(text, str):
            raise InputError(
                f"{place}: '{field}' is {json.dumps(text)[:40]}, not a string. "
                "Mend the line, or set the source's `field`."
            )
        return text

    def _wrong_encoding(self, place: str) -> InputError:
        return InputError(
            f"{place}: this is not {self.settings.encoding} text. Save the file as UTF-8, "
            "or set the source's `encoding` (such as cp1252)."
        )


def _parse(line: str, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too deep or too large")
        cause = "a JSON array starts here" if line.strip() == "[" else cause
        raise InputError(
            f"{place}: not valid JSON ({cause}). JSON Lines has one whole object on each line."
        ) from None
    if not isinstance(record, dict):
        raise InputError(f'{place}: not a JSON object. Write each line as {{"text": "..."}}.')
    return record


def _too_long(place: str) -> InputError:
    return InputError(f"{place}: a document may have {MAX_DOCUMENT:,} characters. Split this one.")
