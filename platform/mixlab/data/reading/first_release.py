"""Which sources the first release misread, so that those alone get a new key.

A file that is now left out has left the key, which needs no more. These are the cases in which
the same files now give other documents.
"""

from mixlab.data.formats.detect import ARROW, DATA, LINES, Kind, kind_of, sniff
from mixlab.data.languages import language_of
from mixlab.data.reading.contents import Contents
from mixlab.data.reading.opening import DAMAGE, decompressed, start_of
from mixlab.data.reading.partitions import partition_fields
from mixlab.data.reading.records import Document, spelled
from mixlab.data.reading.settings import Reading
from mixlab.data.sources.locations import SourceFile


def was_misread(contents: Contents, settings: Reading, uses_fields: bool) -> bool:
    files, kind = [file for file in contents.files if not file.skip], contents.kind
    containers = {"warc", "notebook", "conversations", *["tar"] * (kind != "code")}
    if contents.roles & containers or spelled(settings.field) in ("messages", "conversations"):
        return True
    if settings.format == "auto" and any(f.ending == ".ds" for f in files if settings.tokenizer):
        return True
    for fields in filter(None, (partition_fields(file.name) for file in files)):
        by_field = settings.repository not in (None, "folder")
        if uses_fields or by_field or language_of(Document("", "", fields)):
            return True
    former = kind_of(contents.files)
    return any(_is_read_otherwise(file, settings, former, kind) for file in files if file.name)


def _is_read_otherwise(file: SourceFile, settings: Reading, former: Kind, kind: Kind) -> bool:
    """Only among data files was Arrow read, and a script made any source one of code."""
    was_skipped = file.ending in ARROW and former != "data" and settings.format == "auto"
    alike = (".parquet", *LINES * ("code" not in (former, kind)))
    if not was_skipped and (former == kind or file.ending not in DATA or file.ending in alike):
        return False
    try:
        with file.path.open("rb") as raw:
            start = start_of(decompressed(raw))
    except DAMAGE:
        return False
    before = "binary" if was_skipped else sniff(file, start, settings, former).format
    return sniff(file, start, settings, kind).format != before
