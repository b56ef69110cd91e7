"""A packed source as an endless series of sequences, in one seed's order."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mixlab.data.rows import Segment
from mixlab.data.shards import OPEN_FILES, Shards, mapped_arrays, save_arrays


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


class Packed(ABC):
    def __init__(self, shards: Shards, context: int, seed: int) -> None:
        self.shards, self.context, self.seed = shards, context, seed

    @abstractmethod
    def sequence(self, number: int) -> list[Segment]: ...

    @abstractmethod
    def sequences_for(self, tokens: int) -> int:
        """How many of the first sequences hold so many real tokens, to within one sequence."""


class Stream(Packed):
    """Cuts the documents, repeated end to end, into full sequences with no padding.

    An epoch is the sequences that end within one pass over the stream, shuffled by the seed.
    So within E epochs no token is seen more than E times.
    """

    def sequences_for(self, tokens: int) -> int:
        return -(-tokens // self.context)

    def sequence(self, number: int) -> list[Segment]:
        total, context = self.shards.tokens, self.context
        epoch = ((number + 1) * context - 1) // total
        first, last = epoch * total // context, (epoch + 1) * total // context
        chosen = first + shuffled(number - first, last - first, f"{self.seed}/{epoch}")
        segments, room = [], context
        for document, start in self.shards.documents_from(chosen * context % total):
            ids, unscored = self.shards.document(document)
            end = min(len(ids), start + room)
            segments.append(Segment(document, ids, start, end, unscored))
            room -= end - start
            if not room:
                break
        return segments


class Piece(NamedTuple):
    """A segment, as a packer plans it."""

    document: int
    start: int
    end: int
    joined: bool = False


def write_rows(rows: Iterable[Sequence[Piece]], path: Path) -> dict[str, int]:
    """Returns how many rows it wrote, and how many documents lie in more than one."""
    flat, sizes = bytearray(), []
    for row in rows:
        flat += np.array(row, np.int64).tobytes()
        sizes.append(len(row))
    pieces = np.frombuffer(flat, np.int64).reshape(-1, len(Piece._fields))
    if sizes:
        save_arrays({"pieces": pieces, "ends": np.cumsum(sizes, dtype=np.int64)}, path)
    return {"rows": len(sizes), "cut": len(np.unique(pieces[pieces[:, 1] > 0, 0]))}


class StoredRows(Packed):
    """The rows that a packer wrote, shuffled in each epoch. They may have padding."""

    def __init__(self, shards: Shards, context: int, seed: int, folder: Path) -> None:
        super().__init__(shards, context, seed)
        paths = sorted(folder.glob("rows-*.safetensors"))
        self._pool = lru_cache(OPEN_FILES)(lambda number: mapped_arrays(paths[number]))
        lengths = []
        for pool in map(self._pool, range(len(paths))):
            reached = np.cumsum(pool["pieces"][:, 2] - pool["pieces"][:, 1])[pool["ends"] - 1]
            lengths.append(np.diff(reached, prepend=0).astype(np.int32))
        self._starts, self._lengths = np.cumsum([0, *map(len, lengths)]), np.concatenate(lengths)

    def _row(self, number: int) -> int:
        epoch, within = divmod(number, len(self._lengths))
        return shuffled(within, len(self._lengths), f"{self.seed}/{epoch}")

    def sequences_for(self, tokens: int) -> int:
        """The most that hold no more, so that `max_epochs` still holds."""
        epochs, left = divmod(tokens, self.shards.tokens)
        count = epochs * len(self._lengths)
        while (left := left - int(self._lengths[self._row(count)])) >= 0:
            count += 1
        return count

    def sequence(self, number: int) -> list[Segment]:
        row = self._row(number)
        which = int(np.searchsorted(self._starts, row, side="right")) - 1
        pool, row = self._pool(which), row - int(self._starts[which])
        pieces = pool["pieces"][pool["ends"][row - 1] if row else 0 : pool["ends"][row]]
        segments = []
        for document, start, end, joined in pieces.tolist():
            ids, unscored = self.shards.document(document)
            segments.append(Segment(document, ids, start, end, unscored, bool(joined)))
        return segments
