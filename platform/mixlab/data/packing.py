"""Packs documents into rows of a fixed length, keeping their boundaries.

A document's targets are its tokens and then EOS. Its inputs are EOS and then its tokens, so
that every token is predicted, the first one too, and from that document alone.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixlab.data.shards import Ints, Shards


class Segment(NamedTuple):
    """The targets `start` to `end` of one document."""

    document: int
    ids: NDArray[Any]
    start: int
    end: int


class Rows(NamedTuple):
    """Three arrays of [rows, context]. Padding has the target -1 and the offset -1."""

    tokens: Ints
    targets: Ints
    offsets: Ints
    """Each token's index in its segment. Boundaries come from here, never from the ids."""


def fill_rows(rows: Sequence[Sequence[Segment]], context: int, eos: int) -> Rows:
    shape = (len(rows), context)
    filled = Rows(*(np.full(shape, padding, np.int64) for padding in (eos, -1, -1)))
    for row, segments in enumerate(rows):
        at = 0
        for _, ids, start, end in segments:
            stop = at + end - start
            filled.targets[row, at:stop] = ids[start:end]
            filled.tokens[row, at] = ids[start - 1] if start else eos
            filled.tokens[row, at + 1 : stop] = ids[start : end - 1]
            filled.offsets[row, at:stop] = np.arange(end - start)
            at = stop
    return filled


def shuffled(index: int, size: int, salt: str) -> int:
    """Where a permutation of range(size) sends an index, without listing the permutation.

    A Feistel network over SHA-256, so the order is the same on every machine and version.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(6):
            noise = hashlib.sha256(f"{salt}/{turn}/{right}".encode()).digest()
            left, right = right, left ^ (int.from_bytes(noise[:8]) & mask)
        index = left << half | right
        if index < size:
            return index


class Concatenation:
    """Cuts a source's stream, repeated end to end, into full sequences with no padding.

    An epoch is the sequences that end within one pass over the stream, shuffled by the seed.
    So within E epochs no token is seen more than E times.
    """

    def __init__(self, shards: Shards, context: int, seed: int) -> None:
        self.shards, self.context, self.seed = shards, context, seed

    def sequence(self, number: int) -> list[Segment]:
        """The source's `number`-th sequence in this seed's order."""
        total, context = self.shards.tokens, self.context
        epoch = ((number + 1) * context - 1) // total
        first, last = epoch * total // context, (epoch + 1) * total // context
        chosen = first + shuffled(number - first, last - first, f"{self.seed}/{epoch}")
        segments, room = [], context
        for document, start, ids in self.shards.documents_from(chosen * context % total):
            end = min(len(ids), start + room)
            segments.append(Segment(document, ids, start, end))
            room -= end - start
            if not room:
                break
        return segments
