"""How much text a source holds, judged from its start so that planning stays quick."""

from collections.abc import Sequence
from typing import NamedTuple

from mixlab.data.reading import Reader
from mixlab.data.sources import Reading, SourceFile
from mixlab.errors import InputError

SAMPLE_BYTES = 16 * 10**6
SAMPLE_DOCUMENTS = 20_000


class Survey(NamedTuple):
    documents: int
    bytes: int
    whole: bool
    """The source was read to its end. Otherwise the counts are scaled up by size on disk."""


def survey(files: Sequence[SourceFile], settings: Reading) -> Survey:
    reader = Reader(files, settings)
    documents = size = 0
    for document in reader:
        documents += 1
        size += len(document.text.encode())
        if size >= SAMPLE_BYTES or documents >= SAMPLE_DOCUMENTS:
            scale = sum(file.size for file in files) / reader.bytes_read
            return Survey(round(documents * scale), round(size * scale), whole=False)
    if not documents:
        raise InputError(
            f"{files[0].path} is empty or holds no text. Add documents, or correct the path."
        )
    return Survey(documents, size, whole=True)
