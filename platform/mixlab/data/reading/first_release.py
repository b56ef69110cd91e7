"""Detect the sources that the first release misread, so that only those get a new key.

A file that is now left out changes the key by itself. This module covers the cases in which the
same files now give other documents.
"""

from mixlab.data.formats import detect
from mixlab.data.formats.detect import SourceKind, detect_format, source_kind
from mixlab.data.languages import language_of
from mixlab.data.reading.contents import SourceContents
from mixlab.data.reading.opening import DamagedFileError, decompress, read_start
from mixlab.data.reading.records import Document, normalize_key
from mixlab.data.reading.settings import Reading
from mixlab.data.reading.splits import partition_fields
from mixlab.data.sources.locations import SourceFile


def was_misread(contents: SourceContents, settings: Reading, uses_fields: bool) -> bool:
    """Return whether the first release took other documents, or other fields, from these files."""
    files, kind = [file for file in contents.files if not file.skip], contents.kind
    containers = {"warc", "notebook", "conversations", *["tar"] * (kind != "code")}
    is_chat = normalize_key(settings.field) in ("messages", "conversations")
    if contents.roles & containers or is_chat:
        return True
    if settings.format == "auto" and any(f.ending == ".ds" for f in files if settings.tokenizer):
        return True
    for fields in filter(None, (partition_fields(file.name) for file in files)):
        by_field = settings.repository not in (None, "folder")
        if uses_fields or by_field or language_of(Document("", "", fields)):
            return True
    former = source_kind(contents.files)
    return any(_is_read_otherwise(file, settings, former, kind) for file in files if file.name)


def _is_read_otherwise(
    file: SourceFile, settings: Reading, former: SourceKind, kind: SourceKind
) -> bool:
    """Return whether a file's format was detected differently.

    The first release read Arrow only among data files, and took any source with a script for code.
    """
    is_arrow = file.ending in detect.ARROW_ENDINGS
    was_skipped = is_arrow and former != "data" and settings.format == "auto"
    alike = (".parquet", *detect.JSONL_ENDINGS * ("code" not in (former, kind)))
    may_differ = former != kind and file.ending in detect.DATA_ENDINGS and file.ending not in alike
    if not (was_skipped or may_differ):
        return False
    try:
        with file.path.open("rb") as raw:
            start = read_start(decompress(raw))
    except DamagedFileError:
        return False
    before = "binary" if was_skipped else detect_format(file, start, settings, former).format
    return detect_format(file, start, settings, kind).format != before
