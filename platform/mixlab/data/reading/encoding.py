"""Which encoding a file is in, as far as its first bytes tell."""

import codecs

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


def detect_encoding(start: bytes, default: str = "utf-8") -> str:
    """The codec named by a byte-order mark, or shown by UTF-16's zero in every other byte."""
    for mark, codec in _MARKS:
        if start.startswith(mark):
            return codec
    even, odd = start[:32:2], start[1:32:2]
    for codec, letters, zeros in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
        printable = all(32 <= byte < 127 or byte in b"\t\r\n" for byte in letters)
        if len(zeros) >= 4 and printable and not any(zeros):
            return codec
    return default
