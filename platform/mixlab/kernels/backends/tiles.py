"""Cut spans into rectangles of queries and keys, which the tiled kernel computes one by one.

A block of queries takes the keys that all of them see as one unmasked tile. What is left goes
to its halves, and so on down, until masking the remaining edge wastes less than another call
would cost. Every visible pair lies in exactly one tile.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mixlab.kernels.blocks import Ints
from mixlab.kernels.transfer import to_device

BLOCK = 1024  # queries; PyTorch's CPU operator reaches its best rate from 768
MIN_QUERIES = 32
MIN_SHARED = 256  # fewer shared keys are cheaper to leave in the masked edge
MAX_KEYS = 4096  # bounds the scores that the portable backend holds
MAX_MASK = 1 << 18
CALL_COST = 8_000  # query-key pairs that take as long as one more tile
KEPT_MASK = 1024  # mask entries kept per query; the rest are rebuilt, so memory stays linear

Intervals = list[tuple[int, int]]


@dataclass(frozen=True)
class TileMask:
    """The mask of a tile whose queries do not all see every key."""

    ranges: Ints
    keys: Ints

    def build(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Return the additive mask [queries, keys], and any queries that see no key of it."""
        bounds = np.searchsorted(self.keys, self.ranges).astype(np.int16)
        column = np.arange(len(self.keys), dtype=np.int16)
        inside = (column >= bounds[..., :1]) & (column < bounds[..., 1:])
        sees = np.logical_or.reduce(inside, axis=1)
        additive, blind = np.where(sees, np.float32(0), np.float32(-np.inf)), ~sees.any(axis=1)
        mask = to_device(additive, device).to(dtype)
        return mask, to_device(blind, device) if blind.any() else None


@dataclass(frozen=True)
class Tile:
    rows: slice
    queries: slice
    keys: list[slice]
    first: bool
    """Whether no earlier tile holds these queries, so that there is nothing to merge with."""
    edge: TileMask | tuple[Tensor, Tensor | None] | None

    def mask(self, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
        if isinstance(self.edge, TileMask):
            return self.edge.build(like.dtype, like.device)
        return self.edge or (None, None)


def cut_tiles(ranges: Ints, dtype: torch.dtype, device: torch.device) -> list[Tile]:
    """Return the tiles of a batch. Neighbouring rows with equal ranges share their tiles."""
    batch, queries = ranges.shape[:2]
    changes = [row for row in range(1, batch) if not np.array_equal(ranges[row], ranges[row - 1])]
    room = batch * queries * KEPT_MASK
    tiles = []
    for top, bottom in zip([0, *changes], [*changes, batch], strict=True):
        cutter = _Cutter(ranges[top], slice(top, bottom))
        for start in range(0, queries, BLOCK):
            for tile in cutter.cut(start, min(start + BLOCK, queries), taken=[]):
                if isinstance(tile.edge, TileMask):
                    room -= len(tile.edge.ranges) * len(tile.edge.keys)
                    if room >= 0:
                        tile = replace(tile, edge=tile.edge.build(dtype, device))
                tiles.append(tile)
    return tiles


class _Cutter:
    def __init__(self, ranges: Ints, rows: slice) -> None:
        self.ranges, self.rows = ranges, rows
        self.call_cost = CALL_COST // (rows.stop - rows.start) ** 0.5

    def cut(self, start: int, end: int, taken: Intervals) -> Iterator[Tile]:
        """Yield the tiles of these queries, without the keys that a larger tile has `taken`."""
        block = self.ranges[start:end]
        lows, highs = block[..., 0].max(axis=0).tolist(), block[..., 1].min(axis=0).tolist()
        shared = _without(sorted(zip(lows, highs, strict=True)), taken)
        shared = [(low, high) for low, high in shared if high - low >= MIN_SHARED]
        for interval in shared:
            yield from self._tiles(start, end, [interval], first=not taken, masked=False)
            taken = sorted([*taken, interval])

        rest = _without(_union(block), taken)
        area = (end - start) * _size(rest)
        needed = int((block[..., 1] - block[..., 0]).sum()) - (end - start) * _size(taken)
        if end - start <= MIN_QUERIES or (area - needed <= self.call_cost and area <= MAX_MASK):
            if rest:
                yield from self._tiles(start, end, rest, first=not taken, masked=area > needed)
            return
        middle = start + -(-(end - start) // (2 * MIN_QUERIES)) * MIN_QUERIES
        yield from self.cut(start, middle, taken)
        yield from self.cut(middle, end, taken)

    def _tiles(
        self, start: int, end: int, intervals: Intervals, *, first: bool, masked: bool
    ) -> Iterator[Tile]:
        every_key = np.concatenate([np.arange(low, high) for low, high in intervals])
        for keys in np.array_split(every_key, -(-len(every_key) // MAX_KEYS)):
            low, high = int(keys[0]), int(keys[-1]) + 1
            parts = [slice(max(a, low), min(b, high)) for a, b in intervals if a < high and low < b]
            edge = TileMask(self.ranges[start:end], keys) if masked else None
            yield Tile(self.rows, slice(start, end), parts, first, edge)
            first = False


def _size(intervals: Intervals) -> int:
    return sum(high - low for low, high in intervals)


def _union(block: Ints) -> Intervals:
    """Return the keys that any of the queries sees, as sorted and disjoint intervals."""
    lows, highs = np.sort(block[..., 0], axis=None), np.sort(block[..., 1], axis=None)
    gaps = np.flatnonzero(lows[1:] > highs[:-1])
    starts = [int(lows[0]), *lows[gaps + 1].tolist()]
    return list(zip(starts, [*highs[gaps].tolist(), int(highs[-1])], strict=True))


def _without(intervals: Intervals, taken: Intervals) -> Intervals:
    left = []
    for low, high in intervals:
        for taken_low, taken_high in taken:
            if taken_low < high and low < taken_high:
                left.append((low, taken_low))
                low = taken_high
        left.append((low, high))
    return [(low, high) for low, high in left if low < high]
