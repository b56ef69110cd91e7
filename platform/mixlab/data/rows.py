"""Fill fixed-length rows of inputs and targets from segments of documents.

A document's targets are its tokens and then EOS. Its inputs are EOS and then its tokens, so every
token is predicted, including the first, and from that document alone. A pretrained model may read
its BOS there instead.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]


class Excerpt:
    """The fetched part of a remote document's tokens, indexed like the whole document."""

    def __init__(self, tokens: NDArray[Any], first: int, length: int) -> None:
        """`first` is the offset of `tokens` in the document, and may be negative."""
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
    """A slice of one document: its targets from `start` to `end`."""

    document: int
    ids: NDArray[Any] | Excerpt
    """The document's tokens. A remote document may have only those from `start - 1` to `end`."""
    start: int
    end: int
    unscored: int = 0
    """How many of the document's first targets are left out of the loss."""
    joined: bool = False
    """Whether it attends to the segment before it, as if they were one document."""

    @property
    def scored(self) -> int:
        return max(0, self.end - max(self.start, self.unscored))


class Rows(NamedTuple):
    """Three arrays of [rows, context]. Padding has the target -1 and the offset -1."""

    tokens: IntArray
    targets: IntArray
    offsets: IntArray
    """Each token's index in its segment, or in a run of joined segments. 0 marks a boundary."""


def fill_rows(rows: Sequence[Sequence[Segment]], context: int, eos: int) -> Rows:
    """Return the input tokens, targets and offsets of rows that are given as segments."""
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
