"""Opens a file through its compression, and as text."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from mixlab.data.reading import records
from mixlab.data.reading.records import RecordError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PREVIEW = 1 << 20
DECOMPRESSION_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zstd.ZstdError)
"""bzip2 raises a bare OSError besides."""

_LONG_WINDOW: Any = {zstd.DecompressionParameter.window_log_max: 31}  # `zstd --long=31` is common
_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": lambda raw: gzip.GzipFile(fileobj=raw),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda raw: zstd.ZstdFile(
        raw, options=_LONG_WINDOW
    ),
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.BZ2File,
}


def decompress(raw: IO[bytes]) -> IO[bytes]:
    """Goes by the first bytes, whatever the name says. A plain file is returned as it is."""
    start = raw.read(10)
    raw.seek(0)
    opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, start)), None)
    return opener(raw) if opener else raw


def read_start(stream: IO[bytes], size: int = PREVIEW) -> bytes:
    """Damage further on is left for the reading proper, which can name its line."""
    blocks: list[bytes] = []
    try:
        while sum(map(len, blocks)) < size and (block := stream.read1(1 << 16)):  # type: ignore[attr-defined]
            blocks.append(block)
    except (*DECOMPRESSION_ERRORS, OSError):
        if not blocks:
            raise
    stream.seek(0)
    return b"".join(blocks)


class BoundedReader(io.RawIOBase):
    """The bytes of a file from where it stands to `end`, or to its own end. Leaves it open."""

    def __init__(self, file: IO[bytes], end: int | None = None) -> None:
        self.file, self.left = file, sys.maxsize if end is None else end - file.tell()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.file.read1(min(len(buffer), self.left))  # type: ignore[attr-defined]
        buffer[: len(data)] = data
        self.left -= len(data)
        return len(data)


class LineReader:
    """A stream as text, with count of its lines. Undecodable bytes become surrogates."""

    def __init__(
        self, stream: IO[bytes], encoding: str, label: str, newline: str | None, end: int | None
    ) -> None:
        buffered = io.BufferedReader(BoundedReader(stream, end), 1 << 16)
        self.text = io.TextIOWrapper(buffered, encoding, "surrogateescape", newline)
        self.encoding, self.label = encoding.removesuffix("-sig"), label
        self.number = 0
        """Of the last line read."""

    def __iter__(self) -> Iterator[str]:
        while line := self.text.readline(records.MAX_DOCUMENT + 1):
            self.number += 1
            if len(line) > records.MAX_DOCUMENT:
                raise records.too_long_error(f"{self.label}, line {self.number}")
            yield line

    def wrong_encoding(self) -> RecordError:
        return RecordError(
            f"this is not {self.encoding} text. Save the file as UTF-8, "
            "or set the source's `encoding` (such as cp1252)."
        )
