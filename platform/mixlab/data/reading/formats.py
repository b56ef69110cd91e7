"""Which format a file is in: by its first bytes where they tell, and otherwise by its name."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from mixlab.data.encoding import detect_encoding
from mixlab.data.languages import language_of_path
from mixlab.data.locations import SourceFile
from mixlab.data.reading.delimited import find_header
from mixlab.data.reading.json_text import is_one_value
from mixlab.data.reading.records import TEXT_FIELDS
from mixlab.data.reading.settings import Format, Reading
from mixlab.data.reading.tokenized import MEGATRON, NUMPY

Kind = Literal["code", "data", "prose"]

_BINARY: dict[bytes, Format] = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    NUMPY: "numpy",
}
_LINES = (".jsonl", ".ndjson", ".jsonlines", ".jl")
_TABLES = (".csv", ".tsv", ".tab")
_DATA = (*_LINES, *_TABLES, ".json", ".parquet", ".arrow", ".feather", ".npy", ".bin", ".idx")
_ABOUT = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|state\.json|_success",
    re.IGNORECASE,
)


class Sniffed(NamedTuple):
    format: Format | Literal["binary", "index"]
    encoding: str
    preview: str


def kind_of(files: Sequence[SourceFile]) -> Kind:
    """In a source of code, a JSON or CSV file with no text field is just one more file."""
    files = [file for file in files if not describes_data(file)]
    data = sum(file.ending in _DATA for file in files)
    if any(language_of_path(file.name) for file in files):
        return "code"
    return "data" if data and 2 * data >= len(files) else "prose"


def describes_data(file: SourceFile) -> bool:
    return bool(_ABOUT.fullmatch(file.name.rpartition("/")[2]))


def is_json(preview: str) -> bool:
    return bool(re.match(r'\s*(\{\s*["}]|\[\s*["\]{])', preview))


def sniff(file: SourceFile, start: bytes, settings: Reading, kind: Kind) -> Sniffed:
    encoding = detect_encoding(start, settings.encoding)
    preview = start.decode(encoding, errors="replace")
    if start.startswith(MEGATRON):
        return Sniffed("index", encoding, "")
    if settings.format != "auto":
        binary = settings.format == "text" and "\0" in preview[:8192]
        return Sniffed("binary" if binary else settings.format, encoding, preview)
    tokens = settings.tokenizer or kind == "data"
    found = next((name for magic, name in _BINARY.items() if start.startswith(magic)), None)
    if file.idx or (found is None and file.ending in (".npy", ".bin") and settings.tokenizer):
        return Sniffed("megatron" if file.idx else "numpy", encoding, "")
    if found and (kind != "code" or found != "numpy") and (tokens or found != "numpy"):
        return Sniffed(found, encoding, "")
    if "\0" in preview[:8192] and file.ending not in (*_LINES, *_TABLES):
        named: dict[str, Format] = {".parquet": "parquet", ".arrow": "arrow", ".npy": "numpy"}
        return Sniffed(named.get(file.ending, "binary") if tokens else "binary", encoding, "")
    return Sniffed(_of_text(file, preview, settings, kind), encoding, preview)


def _of_text(file: SourceFile, preview: str, settings: Reading, kind: Kind) -> Format:
    if file.name and language_of_path(file.name):
        return "text"
    wanted = file.ending in _DATA and (kind == "data" or settings.field is not None)
    wanted |= file.ending in _LINES and kind != "code"
    opening = preview.lstrip()
    if is_json(opening):
        first, _, rest = re.split("(\r\n?|\n|$)", opening, maxsplit=1)
        fields = [settings.field.partition(".")[0]] if settings.field else TEXT_FIELDS
        named = any(re.search(f'(?i)"{re.escape(field)}"\\s*:', opening) for field in fields)
        by_line = first.startswith("{") and rest.lstrip().startswith('{"')
        if by_line and (wanted or named or kind != "code"):
            return "jsonl"
        if wanted or (named and kind != "code"):
            one_line = first.startswith("{") and file.ending in _LINES and first.strip() != "{"
            return "jsonl" if one_line or (by_line and is_one_value(first)) else "json"
        return "text"
    header = find_header(preview, settings.field, settings.delimiter)
    tabbed = header.delimiter == "\t" if header else file.ending != ".csv"
    if file.ending in _TABLES and (wanted or (header and kind != "code")):
        return "tsv" if tabbed or (file.ending != ".csv" and len(header.names) == 1) else "csv"  # type: ignore[union-attr]
    if header and len(header.names) > 1 and (wanted or _is_plainly_a_table(header.names, file)):
        return "tsv" if tabbed else "csv"
    return "jsonl" if wanted else "text"


def _is_plainly_a_table(names: list[str], file: SourceFile) -> bool:
    """Excel's "Unicode text" is a TSV called .txt. Prose must never pass for one."""
    return not file.name and all(re.fullmatch(r"[\w.-]*", name) for name in names)
