"""Estimate how much text a source holds from its first documents, so that planning stays quick."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mixlab.data.reading.pieces import FileRange
from mixlab.data.reading.reader import DocumentReader
from mixlab.data.reading.records import Document
from mixlab.data.sources.locations import SourceFile
from mixlab.data.split import HoldOutRule, Splitter
from mixlab.errors import InputError

SAMPLE_BYTES = 16 * 10**6
SAMPLE_DOCUMENTS = 20_000
SAMPLE_LENGTHS = 4096


class SizeEstimate(NamedTuple):
    documents: int
    bytes: int
    is_exact: bool
    """Whether the source was read to its end. Otherwise the counts are scaled by size on disk."""
    held_out: float
    """The share of the bytes that is held out."""
    lengths: list[int]
    """The lengths in bytes of a sample of the documents."""


def no_text_error(files: Sequence[SourceFile]) -> InputError:
    return InputError(
        f"{files[0].path} is empty or holds no text. Add documents, or correct the path. "
        "`mixlab data` shows what was skipped."
    )


def sample_documents(
    files: Sequence[SourceFile], reader: DocumentReader, thinning: int = 1
) -> Iterator[Document]:
    """Yield a source's first documents. `thinning` divides the size of the sample."""
    count = size = 0
    for document in (
        each for each in reader.read(map(FileRange, files)) if isinstance(each, Document)
    ):
        yield document
        count, size = count + 1, size + len(document.text.encode())
        if size * thinning >= SAMPLE_BYTES or count * thinning >= SAMPLE_DOCUMENTS:
            return


def estimate_size(
    files: Sequence[SourceFile], reader: DocumentReader, rule: HoldOutRule
) -> SizeEstimate:
    sizes, held, bytes_read, splitter = [], 0, 0, Splitter(rule)
    for document in sample_documents(files, reader):
        sizes.append(len(document.text.encode()))
        held += sizes[-1] * next(splitter.assign(document))[0]
        bytes_read = reader.bytes_read  # The reader loses its position once the sample ends.
    if not sizes:
        raise no_text_error(files)
    count, size, lengths = len(sizes), sum(sizes), sizes[:: -(-len(sizes) // SAMPLE_LENGTHS)]
    if size >= SAMPLE_BYTES or count >= SAMPLE_DOCUMENTS:
        scale = sum(file.size for file in files if not file.skip) / max(1, bytes_read)
        return SizeEstimate(
            round(count * scale), round(size * scale), False, rule.threshold, lengths
        )
    return SizeEstimate(
        count, size, True, held / size if 0 < held < size else rule.threshold, lengths
    )
