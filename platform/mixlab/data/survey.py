"""How much text a source holds, judged from its start so that planning stays quick."""

from collections.abc import Sequence
from typing import NamedTuple

from mixlab.data.locations import SourceFile
from mixlab.data.reading.pieces import Span
from mixlab.data.reading.reader import Reader
from mixlab.data.reading.records import Document
from mixlab.data.split import Rule, Splitter
from mixlab.errors import InputError

SAMPLE_BYTES = 16 * 10**6
SAMPLE_DOCUMENTS = 20_000


class Survey(NamedTuple):
    documents: int
    bytes: int
    whole: bool
    """The source was read to its end. Otherwise the counts are scaled up by size on disk."""
    held_out: float
    """The share of the bytes."""


def no_text(files: Sequence[SourceFile]) -> InputError:
    return InputError(
        f"{files[0].path} is empty or holds no text. Add documents, or correct the path. "
        "`mixlab data` shows what was skipped."
    )


def survey(files: Sequence[SourceFile], reader: Reader, rule: Rule) -> Survey:
    documents = size = held = 0
    splitter = Splitter(rule)
    for document in reader.read(map(Span, files)):
        if isinstance(document, Document):
            documents += 1
            size += (own := len(document.text.encode()))
            held += own * next(splitter.sides(document))[0]
        if size >= SAMPLE_BYTES or documents >= SAMPLE_DOCUMENTS:
            scale = sum(file.size for file in files if not file.skip) / max(1, reader.bytes_read)
            return Survey(round(documents * scale), round(size * scale), False, rule.threshold)
    if not documents:
        raise no_text(files)
    return Survey(documents, size, True, held / size if 0 < held < size else rule.threshold)
