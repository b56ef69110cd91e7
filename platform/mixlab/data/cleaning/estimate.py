"""Estimate from a sample how much of a source its cleaners keep, so that planning stays quick."""

from collections.abc import Iterable, Sequence

from mixlab.data.cleaning.cleaner import Cleaner
from mixlab.data.cleaning.duplicates import Duplicates, NearDuplicates
from mixlab.data.cleaning.screening import ListFiles, load_judges
from mixlab.data.languages import language_of
from mixlab.data.reading.records import Document
from mixlab.data.split import unit_hash

JUDGED_BYTES = 2 * 10**6


def kept_share(
    documents: Iterable[Document],
    cleaners: Sequence[Cleaner],
    language: str | None,
    lists: ListFiles,
    thinning: int = 1,
) -> float:
    """Return the share of bytes kept. Deduplication sees all documents, and filters a subset."""
    near = next((each for each in cleaners if isinstance(each, NearDuplicates)), None)
    exact = near or any(isinstance(each, Duplicates) for each in cleaners)
    seen: set[object] = set()
    distinct, total = [], 0
    for document in documents:
        total += len(encoded := document.text.encode())
        keys: set[object] = {place := unit_hash(encoded)} if exact else set()
        if near:
            bands = near.signature(document.text[:5000]).reshape(near.bands, near.rows)
            keys |= {band.tobytes() for band in bands}
        if seen.isdisjoint(keys):
            distinct.append((place if exact else unit_hash(encoded), len(encoded), document))
        seen |= keys

    judged = kept = 0
    judges = load_judges(cleaners, lists)
    for count, (_, size, document) in enumerate(sorted(distinct, key=lambda each: each[0])):
        if judged * thinning >= JUDGED_BYTES and count * thinning >= 100:
            break
        found = language_of(document, language)
        judged, kept = judged + size, kept + size * (not any(j(document, found) for j in judges))
    return sum(size for _, size, _ in distinct) / max(1, total) * kept / max(1, judged)
