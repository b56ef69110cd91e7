"""Rows of a fixed length, filled from segments of documents whose boundaries they keep.

A document's targets are its tokens and then EOS. Its inputs are EOS and then its tokens, so
that every token is predicted, the first one too, and from that document alone. A published
model may read its BOS there instead.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]


class Excerpt:
    """The tokens of a document that were fetched, indexed as the whole document is."""

    def __init__(self, tokens: NDArray[Any], first: int, length: int) -> None:
        """`first` is the place of `tokens` in the document, and may lie before its start."""
        self._tokens, self._first, self._length = tokens, first, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self[index : index + 1 or None][0]
        start, end, stride = index.indices(self._length)
        if stride != 1 or not 0 <= start - self._first <= end - self._first <= len(self._tokens):
            raise IndexError(f"The tokens {start} to {end} of this document were not fetched.")
        return self._tokens[start - self._first : end - self._first]


class Segment(NamedTuple):
    """The targets `start` to `end` of one document."""

    document: int
    ids: NDArray[Any] | Excerpt
    """Of a remote document, only the tokens `start - 1` to `end` may be there."""
    start: int
    end: int
    unscored: int = 0
    """The document's first targets that bear no loss."""
    joined: bool = False
    """It sees the segment before it, as if they were one document."""

    @property
    def scored(self) -> int:
        return max(0, self.end - max(self.start, self.unscored))


class Rows(NamedTuple):
    """Three arrays of [rows, context]. Padding has the target -1 and the offset -1."""

    tokens: IntArray
    targets: IntArray
    offsets: IntArray
    """Each token's index in its segment, or in joined ones. Boundaries come from here alone."""


def fill_rows(rows: Sequence[Sequence[Segment]], context: int, eos: int) -> Rows:
    shape = (len(rows), context)
    filled = Rows(*(np.full(shape, padding, np.int64) for padding in (eos, -1, -1)))
    for row, segments in enumerate(rows):
        at = began = 0
        for segment in segments:
            _, ids, start, end, _, joined = segment
            stop, began = at + end - start, began if joined else at
            filled.targets[row, stop - segment.scored : stop] = ids[end - segment.scored : end]
            filled.tokens[row, at] = ids[start - 1] if start else eos
            filled.tokens[row, at + 1 : stop] = ids[start : end - 1]
            filled.offsets[row, at:stop] = np.arange(at - began, stop - began)
            at = stop
    return filled
