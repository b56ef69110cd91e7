"""How much text a source holds, judged from its start so that planning stays quick."""

from collections.abc import Sequence
from typing import NamedTuple

from mixlab.data.locations import SourceFile
from mixlab.data.reading.pieces import Span
from mixlab.data.reading.reader import Reader
from mixlab.data.reading.records import Document
from mixlab.errors import InputError

SAMPLE_BYTES = 16 * 10**6
SAMPLE_DOCUMENTS = 20_000


class Survey(NamedTuple):
    documents: int
    bytes: int
    whole: bool
    """The source was read to its end. Otherwise the counts are scaled up by size on disk."""


def no_text(files: Sequence[SourceFile]) -> InputError:
    return InputError(
        f"{files[0].path} is empty or holds no text. Add documents, or correct the path. "
        "`mixlab data` shows what was skipped."
    )


def survey(files: Sequence[SourceFile], reader: Reader) -> Survey:
    documents = size = 0
    for document in reader.read(map(Span, files)):
        if isinstance(document, Document):
            documents += 1
            size += len(document.text.encode())
        if size >= SAMPLE_BYTES or documents >= SAMPLE_DOCUMENTS:
            scale = sum(file.size for file in files if not file.skip) / max(1, reader.bytes_read)
            return Survey(round(documents * scale), round(size * scale), whole=False)
    if not documents:
        raise no_text(files)
    return Survey(documents, size, whole=True)
