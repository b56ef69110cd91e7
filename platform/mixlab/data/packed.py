"""Present a packed source as an endless series of sequences, shuffled by a seed in each epoch."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixlab.data.arrays import ArrayFiles, ReadDemand, item_bounds, save_arrays
from mixlab.data.packers.best_fit import BestFit
from mixlab.data.packers.packer import Piece, PoolDocument
from mixlab.data.rows import IntArray, Segment
from mixlab.data.shards import Shards
from mixlab.data.shuffle import permutation_chunks, permutation_prefix, permute_index
from mixlab.storage.ranges import RangeFiles, map_reads

Intervals = IntArray
"""[2, count]: the starts and ends of disjoint ranges of a source's token stream."""


class RowPieces(NamedTuple):
    """The ranges of the token stream that make up each row, in row order."""

    starts: IntArray
    ends: IntArray
    rows: IntArray
    joined: NDArray[np.bool_]


class PackedSource(ABC):
    """Random access to the training sequences of one source."""

    def __init__(self, shards: Shards, context: int, seed: int) -> None:
        self.shards, self.context, self.seed = shards, context, seed

    def expect(self, tokens: float, share: float) -> None:
        """Announce how many tokens remain, and this machine's share, to guide fetching."""
        epochs, rest = divmod(tokens / self.shards.tokens, 1)
        unread = math.pow(1 - share, epochs) * (1 - share * rest)
        self.shards.arrays.demand = ReadDemand(1 - unread, tokens * share / self.context)

    @abstractmethod
    def sequence(self, number: int) -> list[Segment]:
        """Return the segments of a sequence. Its number counts on across epochs."""

    @abstractmethod
    def sequences_for(self, tokens: int) -> int:
        """Return how many sequences hold this many real tokens, to within one sequence."""

    @abstractmethod
    def pieces(self) -> RowPieces:
        """Return the pieces of one epoch's rows, before they are shuffled."""

    @abstractmethod
    def read_in_epoch(self, tokens: int) -> Intervals:
        """Return the ranges that the current epoch has read after this many tokens in all."""


class ConcatenatedRows(PackedSource):
    """Full sequences without padding, cut from the documents repeated end to end.

    An epoch is the sequences that end within one pass over the stream, shuffled by the seed. No
    token is therefore seen more than E times in E epochs.
    """

    def sequences_for(self, tokens: int) -> int:
        return -(-tokens // self.context)

    def sequence(self, number: int) -> list[Segment]:
        total, context = self.shards.tokens, self.context
        epoch = ((number + 1) * context - 1) // total
        first, last = epoch * total // context, (epoch + 1) * total // context
        chosen = first + permute_index(number - first, last - first, f"{self.seed}/{epoch}")
        return self.shards.read_segments(chosen * context % total, context)

    def pieces(self) -> RowPieces:
        starts = np.arange(0, self.shards.tokens, self.context)
        ends = (starts + self.context).clip(max=self.shards.tokens)
        return RowPieces(starts, ends, np.arange(len(starts)), np.zeros(len(starts), bool))

    def read_in_epoch(self, tokens: int) -> Intervals:
        total, context = self.shards.tokens, self.context
        epoch = tokens // total
        first, last = epoch * total // context, (epoch + 1) * total // context
        count = self.sequences_for(tokens) - first
        starts = (first + permutation_prefix(count, last - first, f"{self.seed}/{epoch}")) * context
        return (np.stack([starts, starts + context]) - epoch * total).clip(min=0)


def write_rows(rows: Iterable[Sequence[Piece]], path: Path) -> dict[str, int]:
    """Write a pool's rows. Return the number of rows, and of documents that were cut."""
    flat, sizes = bytearray(), []
    for row in rows:
        flat += np.array(row, np.int64).tobytes()
        sizes.append(len(row))
    pieces = np.frombuffer(flat, np.int64).reshape(-1, len(Piece._fields))
    if sizes:
        save_arrays({"pieces": pieces, "ends": np.cumsum(sizes, dtype=np.int64)}, path)
    return {"rows": len(sizes), "cut": len(np.unique(pieces[pieces[:, 1] > 0, 0]))}


def row_lengths(pools: ArrayFiles, name: str) -> NDArray[np.int32]:
    """Return the number of real tokens in each row of one pool."""
    pieces, ends = (pools[name][array][:] for array in ("pieces", "ends"))
    reached = np.cumsum(pieces[:, 2] - pieces[:, 1])[ends - 1]
    lengths: NDArray[np.int32] = np.diff(reached, prepend=0).astype(np.int32)
    return lengths


class StoredRows(PackedSource):
    """The rows that a packer wrote, shuffled in each epoch. They may have padding."""

    def __init__(
        self,
        shards: Shards,
        context: int,
        seed: int,
        folder: RangeFiles,
        stored_lengths: Callable[[str], NDArray[np.int32] | None] = lambda name: None,
        memo: Callable[[str, Callable[[], Any]], Any] = lambda key, compute: compute(),
    ) -> None:
        """`stored_lengths` returns a pool's `row_lengths` if they were stored.

        `memo` shares the values derived from those lengths among ranks, so that only one rank has
        to read them.
        """
        super().__init__(shards, context, seed)
        files = {name: file for name, file in folder.items() if name.startswith("rows-")}
        self._pools, self._names = ArrayFiles(files), sorted(files)
        self._stored_lengths, self._memo = stored_lengths, memo
        counts = memo("rows", lambda: [len(each) for each in self._lengths])
        self._starts = [0, *accumulate(counts)]

    @cached_property
    def _lengths(self) -> list[NDArray[np.int32]]:
        def of_pool(name: str) -> NDArray[np.int32]:
            stored = self._stored_lengths(name)
            return row_lengths(self._pools, name) if stored is None else stored

        return map_reads(of_pool, self._names, remote=self._pools.remote)

    def expect(self, tokens: float, share: float) -> None:
        super().expect(tokens, share)
        self._pools.demand = self.shards.arrays.demand

    def sequences_for(self, tokens: int) -> int:
        """Round down to whole sequences, so that `max_epochs` is never exceeded."""
        epochs, left = divmod(tokens, self.shards.tokens)
        salt = f"{self.seed}/{epochs}"
        more: int = left and self._memo(f"{salt}/{left}", partial(self._rows_within, left, salt))
        return epochs * self._starts[-1] + more

    def _rows_within(self, tokens: int, salt: str) -> int:
        lengths, count = np.concatenate(self._lengths), 0
        for rows in permutation_chunks(len(lengths), salt):
            reached = np.cumsum(lengths[rows], dtype=np.int64)
            count += int(np.searchsorted(reached, tokens, side="right"))
            if (tokens := tokens - int(reached[-1])) < 0:
                break
        return count

    def sequence(self, number: int) -> list[Segment]:
        epoch, within = divmod(number, self._starts[-1])
        row = permute_index(within, self._starts[-1], f"{self.seed}/{epoch}")
        which = bisect_right(self._starts, row) - 1
        pool, row = self._pools[self._names[which]], row - self._starts[which]
        pieces = pool["pieces"][slice(*item_bounds(pool["ends"], row, row + 1))].tolist()

        def segment(piece: list[int]) -> Segment:
            document, start, end, joined = piece
            return self.shards.segment(document, start, end)._replace(joined=bool(joined))

        return map_reads(segment, pieces, remote=self.shards.arrays.makes_requests)

    def pieces(self) -> RowPieces:
        pools = [self._pools[name] for name in self._names]
        documents, starts, ends, joined = np.concatenate([pool["pieces"][:] for pool in pools]).T
        sizes = np.concatenate([np.diff(pool["ends"][:], prepend=0) for pool in pools])
        at, rows = self.shards.document_starts()[documents], np.arange(len(sizes)).repeat(sizes)
        return RowPieces(at + starts, at + ends, rows, joined.astype(bool))

    def read_in_epoch(self, tokens: int) -> Intervals:
        epoch, count = divmod(self.sequences_for(tokens), self._starts[-1])
        starts, ends, rows, _ = self.pieces()
        read = np.isin(rows, permutation_prefix(count, self._starts[-1], f"{self.seed}/{epoch}"))
        return np.stack([starts[read], ends[read]])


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
    numbers, short = np.arange(len(sizes)), np.flatnonzero((sizes > 0) & (sizes < context))
    entries = [*map(PoolDocument, short.tolist(), sizes[short].tolist())]
    for row in BestFit().arrange(entries, (), context):
        numbers[[piece.document for piece in row]] = row[0].document
    kept, rows = np.unique(numbers[pieces.rows], return_inverse=True)
    rows = permutation_prefix(len(kept), len(kept), salt)[rows]
    order = np.argsort(rows, kind="stable")
    return RowPieces(pieces.starts[order], pieces.ends[order], rows[order], pieces.joined[order])


class RepackedSource(PackedSource):
    """The rows of `packed` without the text that `earlier` gave in its first `tokens` tokens.

    It continues an epoch after the rows have changed, as when a phase doubles the context length.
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
            length = int(ends[piece] - starts[piece])
            first, *rest = self.shards.read_segments(int(starts[piece]), length)
            segments += [first._replace(joined=bool(joined[piece])), *rest]
        return segments

    def pieces(self) -> RowPieces:
        return self._packed.pieces()

    def read_in_epoch(self, tokens: int) -> Intervals:
        if (beyond := tokens - self._start - self._size) >= 0:
            return self._packed.read_in_epoch(self._next_epoch + beyond)
        own = self._pieces.rows < self.sequences_for(tokens)
        return np.hstack([self._read, [self._pieces.starts[own], self._pieces.ends[own]]])
