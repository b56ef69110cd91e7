"""Open a file through its compression, and read it as lines of text."""

import bz2
import csv
import gzip
import io
import lzma
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mixlab.data.reading import records
from mixlab.data.reading.records import RecordError
from mixlab.errors import InputError, MixlabError
from mixlab.files import VirtualFile

PREVIEW = 1 << 20
_ASCII_IN_UTF_16 = re.compile(rb"([\t\r\n -~]\0){4,}|(\0[\t\r\n -~]){4,}")


class DamagedFileError(Exception):
    """A file is truncated or corrupt. The caller names the file, and may skip the rest of it."""


class BoundedReader(io.RawIOBase):
    """A view of a file from its current position to `end`. Closing it leaves the file open."""

    def __init__(self, file: IO[bytes], end: int | None = None) -> None:
        self.file, self.left = file, sys.maxsize if end is None else end - file.tell()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.file.read1(min(len(buffer), self.left))  # type: ignore[attr-defined]
        buffer[: len(data)] = data
        self.left -= len(data)
        return len(data)


class _DecompressedStream(BoundedReader):
    """The output of a decompressor, which raises DamagedFileError in place of its own errors."""

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except Exception as error:
            if isinstance(error, MixlabError | MemoryError) or getattr(error, "errno", None):
                raise  # The disk, the network or the memory failed, and the file may be intact.
            raise DamagedFileError(error) from None


def _open_zstd(raw: Any) -> Any:
    from pyzstd import DParameter, ZstdFile

    return ZstdFile(raw, level_or_option={DParameter.windowLogMax: 31})  # for `zstd --long=31`


# Unlike xopen's readers, these return all the text that comes before a cut. pzstd's files start
# with a skippable frame, which is the second pattern for zstd.
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
}


def decompress(raw: IO[bytes]) -> IO[bytes]:
    """Return a decompressing stream, chosen by the file's first bytes, or a plain file as it is."""
    start = raw.read(10)
    raw.seek(0)
    opener = next((each for magic, each in _DECOMPRESSORS.items() if re.match(magic, start)), None)
    return io.BufferedReader(_DecompressedStream(opener(raw))) if opener else raw


def is_compressed(stream: IO[bytes]) -> bool:
    return isinstance(getattr(stream, "raw", None), _DecompressedStream)


@contextmanager
def open_content(path: Path | VirtualFile, max_bytes: int = 0) -> Iterator[IO[bytes]]:
    """Open a file's decompressed content. Any failure to read it becomes an InputError."""
    try:
        with path.open("rb") as raw:
            stream = decompress(raw)
            if max_bytes and len(stream.read(max_bytes + 1)) > max_bytes:
                raise InputError(f"{path} is over {max_bytes // 10**6} MB. Take a sample of it.")
            stream.seek(0)
            yield stream
    except (DamagedFileError, OSError, UnicodeError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"{path} cannot be read ({cause}). Check the path, or copy the file again."
        ) from None


def read_start(stream: IO[bytes], size: int = PREVIEW) -> bytes:
    """Return a stream's first bytes and rewind it.

    Damage after the first block is left for the reader, which can name the line.
    """
    blocks: list[bytes] = []
    try:
        while sum(map(len, blocks)) < size and (block := stream.read1(1 << 16)):  # type: ignore[attr-defined]
            blocks.append(block)
    except DamagedFileError:
        if not blocks:
            raise
    stream.seek(0)
    return b"".join(blocks)


def detect_encoding(start: bytes, default: str = "utf-8") -> str:
    """Return the codec that a byte-order mark names, in the form that also removes the mark.

    UTF-16 needs no mark if it starts with ASCII. Its zero bytes would make it pass for binary.
    """
    from bs4.dammit import EncodingDetector

    if _ASCII_IN_UTF_16.fullmatch(start[:32]):
        return "utf-16-le" if start[0] else "utf-16-be"
    marked = EncodingDetector.strip_byte_order_mark(start[:4].ljust(4))[1]
    return marked.rstrip("lbe").replace("utf-8", "utf-8-sig") if marked else default


class LineReader:
    """A text stream that counts its lines. Undecodable bytes become surrogates."""

    def __init__(
        self, stream: IO[bytes], encoding: str, label: str, newline: str | None, end: int | None
    ) -> None:
        buffered = io.BufferedReader(BoundedReader(stream, end), 1 << 16)
        self.text = io.TextIOWrapper(buffered, encoding, "surrogateescape", newline)
        self.encoding, self.label = encoding.removesuffix("-sig"), label
        self.number = 0
        """The number of the last line that was read."""

    def __iter__(self) -> Iterator[str]:
        while line := self.text.readline(records.MAX_DOCUMENT + 1):
            self.number += 1
            if len(line) > records.MAX_DOCUMENT:
                raise records.too_long_error(f"{self.label}, line {self.number}")
            yield line

    def wrong_encoding(self, example: str = "cp1252") -> RecordError:
        return RecordError(
            f"this is not {self.encoding} text. Save the file as UTF-8, "
            f"or set the source's `encoding` (such as {example})."
        )
