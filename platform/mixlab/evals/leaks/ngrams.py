"""Vectorised hashes of byte n-grams, and a hash table to look them up in."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from mixlab.data.cleaning.ngrams import Hashes

Ints = NDArray[np.int64]

BLOCK = 1 << 17  # This many bytes are hashed at once, so that the work stays in the CPU's cache.
OVERLAP = 1 << 12
END = b"\0"

_BASE = 0x9E3779B97F4A7C15
_WIDE_PUNCTUATION = re.compile("[\xa1-\xbf\u2000-\u206f\u3000-\u303f]")


def normalize(text: str) -> bytes:
    """Return the text in lower case, with Unicode forms and punctuation normalized."""
    if not text.isascii():
        text = _WIDE_PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", text).casefold())
    return text.encode().lower().replace(END, b" ")


def blocks_of(texts: Iterable[str]) -> Iterator[bytes]:
    """Yield blocks of normalized texts, each text followed by END. Long ones overlap in pieces."""
    pieces, size = [], 0
    for text in map(normalize, texts):
        for start in range(0, max(1, len(text) - OVERLAP), BLOCK):
            pieces += [text[start : start + BLOCK + OVERLAP], END]
            if (size := size + len(pieces[-2]) + 1) >= BLOCK:
                yield b"".join(pieces)
                pieces, size = [], 0
    if pieces:
        yield b"".join(pieces)


@cache
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    up, down = (np.full(1 << bits, base, np.uint64) for base in (_BASE, pow(_BASE, -1, 2**64)))
    down[0] = 1
    return up.cumprod(), down.cumprod()


class NGrams:
    """Polynomial hashes of a text's n-grams of any length, from one pass of prefix sums."""

    def __init__(self, text: bytes) -> None:
        up, self._down = _powers(len(text).bit_length())
        self._sums = np.zeros(len(text) + 1, np.uint64)
        np.cumsum(np.frombuffer(text, np.uint8) * up[: len(text)], out=self._sums[1:])

    def hashes(self, length: int) -> Hashes:
        """Return the hash of the n-gram at each position."""
        found: Hashes = self._sums[length:] - self._sums[: max(0, len(self._sums) - length)]
        found *= self._down[: len(found)]
        return found


class HashTable:
    """A static table of numbered entries, several of which may have the same hash."""

    def __init__(self, hashes: Hashes) -> None:
        self._order = np.argsort(hashes, kind="stable")
        self._sorted = hashes[self._order]
        bits = min(26, len(hashes).bit_length() + 7)
        self._shift = np.uint64(64 - bits)
        self._filter = np.zeros(1 << bits, bool)  # One look-up in this rules out most hashes.
        self._filter[self._sorted >> self._shift] = True

    def find(self, hashes: Hashes) -> tuple[Ints, Ints]:
        """Return every match, as indices into `hashes` and the numbers of the entries."""
        places = np.flatnonzero(self._filter.take((hashes >> self._shift).view(np.int64)))
        first = np.searchsorted(self._sorted, hashes[places])
        found = first < len(self._sorted)
        found[found] = self._sorted[first[found]] == hashes[places[found]]
        places, first = places[found], first[found]
        counts = np.searchsorted(self._sorted, hashes[places], side="right") - first
        entries = np.arange(counts.sum()) + np.repeat(first - counts.cumsum() + counts, counts)
        return places.repeat(counts), self._order[entries]
