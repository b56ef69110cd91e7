"""Turns the records of any format into documents, and says why it passes over any."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray

from mixlab.data.formats import delimited, tokenized
from mixlab.data.formats.detect import DetectedFormat, SourceKind, detect_format
from mixlab.data.formats.json_text import json_lines, json_values
from mixlab.data.formats.notebook import notebook_text
from mixlab.data.formats.webdataset import group_samples
from mixlab.data.reading import records
from mixlab.data.reading.contents import find_contents
from mixlab.data.reading.opening import DECOMPRESSION_ERRORS, LineReader, decompress, read_start
from mixlab.data.reading.partitions import partition_fields
from mixlab.data.reading.pieces import FileRange
from mixlab.data.reading.records import Document, DroppedDocument, Record, RecordError, as_document
from mixlab.data.reading.settings import Reading
from mixlab.data.sources.locations import SourceFile, matches_glob
from mixlab.data.sources.tar import TarMember, tar_members
from mixlab.data.tokenizers.published import TokenizerFile
from mixlab.errors import InputError

MAX_NESTING = 3  # tar files within tar files


class DocumentReader:
    """`vocabulary` is the tokenizer that the source's settings name."""

    def __init__(
        self, settings: Reading, kind: SourceKind, vocabulary: TokenizerFile | None = None
    ) -> None:
        self.settings, self.kind, self.vocabulary = settings, kind, vocabulary
        self.formats: Counter[str] = Counter()
        """Files by format."""
        self._finished_bytes = 0
        self._raw: IO[bytes] | None = None
        self._lines: LineReader | None = None
        self._members: tuple[DocumentReader, float] | None = None
        """In a tar file: the reader of its members, and its bytes on disk for each of theirs."""

    @property
    def bytes_read(self) -> int:
        """How far into whole files, as they lie on disk, reading has come."""
        if self._members:
            return self._finished_bytes + round(self._members[0].bytes_read * self._members[1])
        return self._finished_bytes + (self._raw.tell() if self._raw else 0)

    def read(self, spans: Iterable[FileRange]) -> Iterator[Document | DroppedDocument]:
        for span in spans:
            file, self._lines = span.file, None
            if file.skip:
                yield DroppedDocument(file.name, file.skip)
                continue
            try:
                with file.path.open("rb") as self._raw:
                    yield from self._file(span, self._raw)
            except UnicodeError:
                yield self._broken(
                    file,
                    "",
                    self._place(),
                    RecordError(
                        "it is cut or not text. Copy it again, or set the source's `encoding`."
                    ),
                )
            except (*DECOMPRESSION_ERRORS, OSError) as error:
                if isinstance(error, OSError) and error.errno:
                    raise InputError(f"{file.path} cannot be read: {error.strerror}.") from None
                damage = RecordError(f"the file is cut or damaged ({error}). Copy it again.")
                yield self._broken(file, "", self._place(), damage)
            finally:
                self._raw = self._members = None
            self._finished_bytes += file.size

    def _place(self) -> str:
        return f"line {self._lines.number + 1}" if self._lines else ""

    def _broken(
        self, file: SourceFile, name: str, place: str, fault: RecordError
    ) -> DroppedDocument:
        if self.settings.skip_broken:
            return DroppedDocument(
                _id(file, name), "broken", ": ".join(filter(None, [place, fault.message]))
            )
        where = ", ".join(filter(None, [str(file.path), place]))
        raise InputError(f"{where}: {fault.message} `skip_broken` passes over what is broken.")

    def _file(self, span: FileRange, raw: IO[bytes]) -> Iterator[Document | DroppedDocument]:
        file, settings = span.file, self.settings
        stream = decompress(raw)
        found = detect_format(file, read_start(stream), settings, self.kind)
        if found.format == "index":
            return
        if found.format == "binary":
            if not file.name:
                raise InputError(
                    f"{file.path} is a binary file in no format that mixlab reads. Unpack it if it "
                    "is a zip file. If it holds tokens, set `tokenizer` and `dtype`."
                )
            yield DroppedDocument(file.name, "binary")
            return
        self.formats[found.format] += not (span.bounds and span.bounds[0])
        if found.format == "tar":
            with _seekable(stream, in_place=stream is raw and isinstance(file.path, Path)) as tar:
                yield from self._tar(file, tar)
            return
        by_folder, partitions = settings.repository == "folder", partition_fields(file.name)
        folder = file.name.partition("/")[0] if by_folder and "/" in file.name else file.repository
        for number, place, value in self._records(span, stream, found, plain=stream is raw):
            if partitions and isinstance(value, Mapping):
                value = {**partitions, **value}
            if isinstance(value, DroppedDocument):
                yield value._replace(id=_id(file, value.id))
                continue
            if not isinstance(value, RecordError | Document):
                value = as_document(
                    value, settings.field, None if by_folder else settings.repository
                )
            if isinstance(value, RecordError):
                yield self._broken(file, str(number or ""), place, value)
            elif name := _id(file, value.id or str(number or "")):
                named = value._replace(id=name, repository=value.repository or folder)
                yield named if value.text else DroppedDocument(name, "empty")

    def _tar(self, file: SourceFile, stream: IO[bytes]) -> Iterator[Document | DroppedDocument]:
        """A tar file is a folder, and the same rule says what it holds."""
        depth = file.path.depth + 1 if isinstance(file.path, TarMember) else 1
        if depth > MAX_NESTING:
            raise InputError(f"{file.path} lies within {MAX_NESTING} other tar files. Unpack them.")
        members, damage = tar_members(stream, str(file.path), depth)
        files, fields = group_samples(
            [
                SourceFile(member, "/".join(filter(None, [file.name, member.key])), file.repository)
                for member in members
                if matches_glob([], member.key.split("/"))
            ]
        )
        contents = find_contents(files, self.settings, root=file.name)
        reader = DocumentReader(self.settings, contents.kind, self.vocabulary)
        size = sum(member.size for member in contents.files if not member.skip)
        self._members = reader, file.size / max(1, size)
        for found in reader.read(map(FileRange, [*contents.files, *contents.left_out])):
            if isinstance(found, Document) and found.id in fields:
                found = found._replace(fields=fields[found.id])
            yield found
        if damage:
            raise EOFError(damage)

    def _records(
        self, span: FileRange, stream: IO[bytes], found: DetectedFormat, *, plain: bool
    ) -> Iterator[Record]:
        file, field, label = span.file, self.settings.field, str(span.file.path)
        if found.format in ("numpy", "megatron", "datatrove"):
            yield from self._decoded(file, stream, found)
        elif found.format == "warc":
            from mixlab.data.formats.warc import warc_pages

            if self.settings.format != "auto":
                raise InputError(f"{label} is a WARC file. Remove the source's `format`.")
            yield from warc_pages(stream, label)
        elif found.format == "notebook":
            yield _cells(_whole(file, self._text(span, stream, found, None)), self.kind)
        elif found.format in ("parquet", "arrow"):
            from mixlab.data.formats import columnar

            with _seekable(stream, in_place=plain) as stream:  # they are read from their end
                if found.format == "parquet":
                    yield from columnar.parquet_rows(stream, span.bounds, field, label)
                else:
                    mapped = file.path if plain and isinstance(file.path, Path) else None
                    yield from columnar.arrow_rows(stream, mapped, field, label)
        elif found.format == "jsonl":
            newline = None if found.ends_lines_with_returns else "\n"
            yield from json_lines(self._text(span, stream, found, newline))
        elif found.format == "json":
            yield from json_values(self._text(span, stream, found, None), field)
        elif found.format == "text":
            yield _whole(file, self._text(span, stream, found, None))
        elif found.preview.strip():
            yield from self._table(span, stream, found)

    def _text(
        self, span: FileRange, stream: IO[bytes], found: DetectedFormat, newline: str | None
    ) -> LineReader:
        start, end = span.bounds or (0, None)
        stream.seek(start)
        self._lines = LineReader(stream, found.encoding, str(span.file.path), newline, end)
        self._lines.number = span.lines_before
        return self._lines

    def _table(self, span: FileRange, stream: IO[bytes], found: DetectedFormat) -> Iterator[Record]:
        field, preview = self.settings.field, found.preview
        header = delimited.find_header(preview, field, self.settings.delimiter)
        if header is None or records.text_names(header.names, field)[1:]:
            names = header.names if header else delimited.first_row(preview)
            raise InputError(
                f"{span.file.path}, line {header.line if header else 1}: "
                f"{records.no_text_field(names, field)} A table needs a header row."
            )
        # Where a file has no bare line feed, even the breaks inside its cells were converted.
        newline = "" if preview.count("\n") > preview.count("\r\n") else None
        lines = partial(self._text, span, stream, found, newline)
        quotes = found.format == "csv" or delimited.uses_quotes(lines(), header)
        return delimited.delimited_rows(lines(), header, quotes=quotes)

    def _decoded(
        self, file: SourceFile, stream: IO[bytes], found: DetectedFormat
    ) -> Iterator[Record]:
        label, vocabulary = str(file.path), self.vocabulary
        if vocabulary is None:
            raise InputError(f"{label} holds tokens. Name the source's `tokenizer` that made them.")
        tokenizer = vocabulary.load(self.settings.eos)
        with ExitStack() as stack:
            documents: Iterator[NDArray[Any]]
            if found.format == "datatrove" and file.idx:
                index = stack.enter_context(file.idx.open("rb"))
                documents = tokenized.datatrove_documents(
                    stream, file.size, index, tokenizer.eos, label
                )
            elif found.format != "megatron":
                documents = tokenized.array_documents(
                    stream, self.settings.dtype, tokenizer.eos, tokenizer.entries, label
                )
            elif file.idx:
                index, bounds = (stack.enter_context(file.idx.open("rb")) for _ in range(2))
                documents = tokenized.megatron_documents(
                    stream, index, bounds, tokenizer.eos, label
                )
            else:
                raise InputError(f"{label} has no .idx beside it. Add it, or set `format: numpy`.")
            for number, ids in enumerate(documents, 1):
                if len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.entries:
                    raise InputError(
                        f"{label}, document {number}: its ids run from {ids.min()} to {ids.max()}, "
                        f"and the tokenizer has {tokenizer.entries:,}. Check it, and `dtype`."
                    )
                document = Document("", tokenizer.decode(ids), tokens=ids)
                yield Record(number, f"document {number}", document)


@contextmanager
def _seekable(stream: IO[bytes], *, in_place: bool) -> Iterator[IO[bytes]]:
    """The stream itself, or a temporary copy where going back in it would be slow."""
    if in_place:
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def _cells(whole: Record, kind: SourceKind) -> Record:
    """Repositories hold notebooks with merge conflicts, which must not stop a corpus of code."""
    if not isinstance(document := whole.value, Document) or not document.text:
        return whole
    if (text := notebook_text(document.text)) is not None:
        return whole._replace(value=document._replace(text=text))
    cause = "this is not a valid notebook. Open and save it in Jupyter, or remove it."
    return whole._replace(
        value=DroppedDocument("", "broken", cause) if kind == "code" else RecordError(cause)
    )


def _id(file: SourceFile, within: str) -> str:
    return ":".join(filter(None, [file.name, within])) or "1"


def _whole(file: SourceFile, lines: LineReader) -> Record:
    text = lines.text.read(records.MAX_DOCUMENT + 1)
    if len(text) > records.MAX_DOCUMENT:
        raise records.too_long_error(lines.label)
    if records.has_surrogate(text):
        line = text.count("\n", 0, records.first_surrogate(text)) + 1
        return Record(0, f"line {line}", lines.wrong_encoding())
    return Record(0, "", Document("", text, path=file.name or f"file{file.ending}"))
