"""Continue an epoch after the rows have changed, as when a phase doubles the context length."""

import numpy as np

from mixlab.data.packed import Intervals, PackedSource, RowPieces
from mixlab.data.packers.best_fit import BestFit
from mixlab.data.packers.packer import PoolDocument
from mixlab.data.rows import Segment
from mixlab.data.shuffle import permutation_prefix


def _without(pieces: RowPieces, read: Intervals) -> RowPieces:
    """Return the unread parts of pieces that cover each token once, keeping their order."""
    by_start, (starts, ends) = np.argsort(pieces.starts), np.sort(read)
    cuts = np.unique(np.concatenate([pieces.starts, starts, ends, [pieces.ends.max()]]))
    lows, highs = cuts[:-1], cuts[1:]
    unread = np.searchsorted(starts, lows, "right") == np.searchsorted(ends, lows, "right")
    lows, highs = lows[unread], highs[unread]
    owners = by_start[np.searchsorted(pieces.starts[by_start], lows, "right") - 1]
    order = np.argsort(owners, kind="stable")
    lows, highs, owners = lows[order], highs[order], owners[order]
    rows = pieces.rows[owners]
    joined = pieces.joined[owners] & (np.diff(rows, prepend=-1) == 0)
    return RowPieces(lows, highs, rows, joined)


def _fill(pieces: RowPieces, context: int, salt: str) -> RowPieces:
    """Merge partly filled rows by best fit, and shuffle all rows."""
    sizes = np.bincount(pieces.rows, pieces.ends - pieces.starts).astype(np.int64)
    numbers, partial = np.arange(len(sizes)), np.flatnonzero((sizes > 0) & (sizes < context))
    entries = [*map(PoolDocument, partial.tolist(), sizes[partial].tolist())]
    for row in BestFit().arrange(entries, (), context):
        numbers[[piece.document for piece in row]] = row[0].document
    kept, rows = np.unique(numbers[pieces.rows], return_inverse=True)
    rows = permutation_prefix(len(kept), len(kept), salt)[rows]
    order = np.argsort(rows, kind="stable")
    return RowPieces(pieces.starts[order], pieces.ends[order], rows[order], pieces.joined[order])


class RepackedSource(PackedSource):
    """The rows of `packed` without the text that `earlier` gave in its first `tokens` tokens.

    The later epochs of `packed` follow unchanged. Sequences are numbered from the point of
    repacking, and tokens are counted from the start of the source.
    """

    def __init__(self, packed: PackedSource, earlier: PackedSource, tokens: int) -> None:
        super().__init__(packed.shards, packed.context, packed.seed)
        self._packed, self._start, self._read = packed, tokens, earlier.read_in_epoch(tokens)
        salt = f"{self.seed}/unread/{tokens}"
        self._pieces = pieces = _fill(_without(packed.pieces(), self._read), self.context, salt)
        self._reached = np.bincount(pieces.rows, pieces.ends - pieces.starts).cumsum()
        self._size = int((pieces.ends - pieces.starts).sum())
        self._next_epoch = (tokens // self.shards.tokens + 1) * self.shards.tokens
        self._shift = packed.sequences_for(self._next_epoch) - len(self._reached)

    def sequences_for(self, tokens: int) -> int:
        if (beyond := tokens - self._start - self._size) < 0:
            return int(np.searchsorted(self._reached, tokens - self._start, "right"))
        return self._packed.sequences_for(self._next_epoch + beyond) - self._shift

    def sequence(self, number: int) -> list[Segment]:
        if number >= len(self._reached):
            return self._packed.sequence(number + self._shift)
        starts, ends, rows, joined = self._pieces
        segments = []
        for piece in range(*np.searchsorted(rows, [number, number + 1])):
            first, *rest = self.shards.read_segments(
                int(starts[piece]), int(ends[piece] - starts[piece])
            )
            segments += [first._replace(joined=bool(joined[piece])), *rest]
        return segments

    def pieces(self) -> RowPieces:
        return self._packed.pieces()

    def read_in_epoch(self, tokens: int) -> Intervals:
        if (beyond := tokens - self._start - self._size) >= 0:
            return self._packed.read_in_epoch(self._next_epoch + beyond)
        own = self._pieces.rows < self.sequences_for(tokens)
        return np.hstack([self._read, [self._pieces.starts[own], self._pieces.ends[own]]])
