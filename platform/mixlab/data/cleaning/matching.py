"""Find exact and near duplicates across any number of shards, in bounded memory.

Each shard writes sorted keys for its documents: one for the exact text and one for each MinHash
band. Each range of keys is then matched separately. A document is dropped if it shares a key with
an earlier one and their signatures confirm the match. Held-out shards come first, and lose no
documents.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mixlab.data.cleaning.duplicates import NearDuplicates
from mixlab.data.cleaning.ngrams import splitmix64
from mixlab.data.reading.records import Document

RANGE_KEYS = 500_000
# Among the earlier documents with the same key, a document is compared with the first 32 and the
# nearest 4.
FIRST, NEAREST = 32, 4
REASONS = ("held_out_copy", "duplicate", "near_duplicate")

Opener = Callable[[], AbstractContextManager[Path]]


class Signatures:
    """The signatures of one shard. A document's number is its shard and its row, 32 bits each."""

    def __init__(self, shard: int, settings: NearDuplicates) -> None:
        self.shard, self.settings = shard, settings
        self.rows: list[int] = []
        self.ids: list[str] = []
        self.digests, self.signatures = bytearray(), bytearray()

    def add(self, row: int, document: Document) -> None:
        self.rows.append(row)
        self.ids.append(document.id)
        self.digests += hashlib.sha256(document.text.encode()).digest()[:16]
        self.signatures += self.settings.signature(document.text).tobytes()

    def write(self, folder: Path) -> int:
        """Write the shard's keys, sketches and ids, and return the number of keys."""
        bands, rows = self.settings.bands, self.settings.rows
        exact, checks = np.frombuffer(self.digests, "<u8").reshape(-1, 2).T
        signatures = np.frombuffer(self.signatures, np.uint32).reshape(-1, bands, rows)
        keys = np.tile(np.arange(bands, dtype=np.uint64), (len(signatures), 1))
        for row in range(rows):
            keys = splitmix64(keys << np.uint64(8) ^ splitmix64(keys + signatures[:, :, row]))
        keys = np.column_stack([exact, keys]).ravel()
        numbers = (self.shard << 32) + np.array(self.rows, np.uint64)
        order = np.argsort(keys, kind="stable")
        np.save(folder / "keys.npy", np.stack([keys[order], numbers.repeat(bands + 1)[order]]))
        # One byte of each hash is enough to confirm a match: 1 in 256 agrees by chance.
        kind = [("number", "u8"), ("check", "u8"), ("sketch", "u1", bands * rows)]
        looks = np.zeros(len(numbers), kind)
        looks["number"], looks["check"] = numbers, checks
        looks["sketch"] = (signatures ^ (signatures >> 8)).reshape(-1, bands * rows) & 255
        np.save(folder / "looks.npy", looks)
        pq.write_table(pa.table({"id": pa.array(self.ids, pa.string())}), folder / "ids.parquet")
        return len(keys)


def _shared_keys(shards: Sequence[Opener], part: int, parts: int) -> NDArray[np.uint64]:
    """Return [2, n]: the sorted keys that are repeated in this range, and their documents."""
    low, high = (np.uint64(min(2**64 - 1, 2**64 * n // parts)) for n in (part, part + 1))
    found = []
    for opener in shards:
        with opener() as folder:
            entries = np.load(folder / "keys.npy", mmap_mode="r")
            found.append(np.array(entries[:, slice(*np.searchsorted(entries[0], [low, high]))]))
    entries = np.concatenate(found, axis=1)
    entries = entries[:, np.lexsort(entries[::-1])]
    _, counts = np.unique(entries[0], return_counts=True)
    return entries.compress(np.repeat(counts > 1, counts), axis=1)


def _sketches(shards: Sequence[Opener], numbers: NDArray[np.uint64]) -> tuple[NDArray[Any], Any]:
    """Return the sketches and the ids of the given documents."""
    looks, ids, owners = [], [], numbers >> np.uint64(32)
    for shard in np.unique(owners).tolist():
        with shards[shard]() as folder, pq.ParquetFile(folder / "ids.parquet") as file:
            stored = np.load(folder / "looks.npy", mmap_mode="r")
            at = np.searchsorted(stored["number"], numbers[owners == shard])
            looks.append(np.array(stored[at]))
            ids += file.read(use_threads=False)["id"].take(at).chunks
    return np.concatenate(looks), pa.chunked_array(ids)


def match_range(
    shards: Sequence[Opener],
    part: int,
    parts: int,
    *,
    held_out: int,
    wanted: Sequence[str],
    threshold: float,
    path: Path,
) -> None:
    """Write any duplicates in one range of keys. The first `held_out` shards are held out."""
    keys, numbers = _shared_keys(shards, part, parts)
    if not len(keys):
        return
    distinct, which = np.unique(numbers, return_inverse=True)
    looks, ids = _sketches(shards, distinct)
    is_held = numbers >> np.uint64(32) < held_out
    firsts = np.searchsorted(keys, keys)
    reasons, originals = np.full(len(keys), len(REASONS)), np.zeros(len(keys), np.int64)
    for turn in range(FIRST + NEAREST):
        later = np.flatnonzero(~is_held & (reasons == len(REASONS)))
        earlier = firsts[later] + turn if turn < FIRST else later - (turn - FIRST + 1)
        valid = (firsts[later] <= earlier) & (earlier < later)
        later, earlier = later[valid], earlier[valid]
        one, other = looks[which[later]], looks[which[earlier]]
        same = one["check"] == other["check"]
        alike = (one["sketch"] == other["sketch"]).mean(axis=1) >= threshold
        reason = np.where(is_held[earlier], 0, np.where(same, 1, 2))
        drops = alike & np.isin(reason, [REASONS.index(name) for name in wanted])
        reasons[later[drops]], originals[later[drops]] = reason[drops], which[earlier[drops]]
    dropped = np.flatnonzero(reasons < len(REASONS))
    dropped = dropped[np.lexsort([originals[dropped], reasons[dropped], numbers[dropped]])]
    dropped = dropped[np.unique(numbers[dropped], return_index=True)[1]]
    columns = {
        "number": numbers[dropped],
        "reason": reasons[dropped],
        "original": distinct[originals[dropped]],
        "id": ids.take(originals[dropped]),
    }
    pq.write_table(pa.table(columns), path, row_group_size=8192)


def read_copies(shard: int, paths: Sequence[Opener]) -> dict[int, tuple[str, str]]:
    """Return the rows that a shard drops, each with its reason and the id of its original."""
    found: list[tuple[int, int, int, str]] = []
    for opener in paths:
        with opener() as folder, pq.ParquetFile(folder / "copies.parquet") as file:
            for group in range(file.num_row_groups):
                extent = file.metadata.row_group(group).column(0).statistics
                if extent and extent.has_min_max and extent.min >> 32 <= shard <= extent.max >> 32:
                    table = file.read_row_group(group, use_threads=False)
                    table = table.filter(table["number"].to_numpy() >> np.uint64(32) == shard)
                    found += zip(*(column.to_pylist() for column in table.columns), strict=True)
    found.sort(reverse=True)  # The strongest reason and the earliest original come last, and win.
    return {number & (2**32 - 1): (REASONS[reason], name) for number, reason, _, name in found}


def signature_rows(folder: Path) -> set[int]:
    return set((np.load(folder / "looks.npy", mmap_mode="r")["number"] & (2**32 - 1)).tolist())
