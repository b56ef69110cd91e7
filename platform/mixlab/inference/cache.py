"""The keys and values that a batch of documents has left behind, in memory set aside beforehand.

New entries go into the next free slots. Those that no later token will see are marked empty, and
when the slots run out the rest are moved together. So a windowed layer's memory stays bounded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mixlab.inference.cache_schedule import CacheSchedule, schedule_for
from mixlab.inference.quantization import QuantizedKV
from mixlab.model.decoder import Decoder
from mixlab.model.layouts.layout import Ints, Pattern, pattern_index
from mixlab.model.placement import to_device

SLACK = 32  # slots, so that entries are moved together only now and then


@dataclass
class LayerGroupCache:
    """The entries of the layers that attend alike."""

    pattern: Pattern
    layers: list[int]
    store: Tensor
    """[layers, keys and values, batch, kv_heads, slots, dim]"""
    ids: Ints
    """[batch, slots in use]: each entry's token in the timeline, or -1."""

    @property
    def used(self) -> int:
        return len(self.ids[0])

    def compact(self) -> None:
        live = self.ids >= 0
        if live.all():
            return
        slots = np.argsort(~live, axis=1, kind="stable")[:, : live.sum(axis=1).max()]
        index = to_device(slots, self.store.device)[None, None, :, None, :, None]
        with torch.inference_mode():  # the store was made in it, wherever the caller is
            self.store[..., : slots.shape[1], :] = self.store.take_along_dim(index, dim=4)
        self.ids = np.take_along_axis(self.ids, slots, axis=1)

    def copy_row(self, row: int) -> "LayerGroupCache":
        """The row's entries in memory of their own, without empty slots."""
        slots = np.flatnonzero(self.ids[row] >= 0)
        store = self.store[:, :, row : row + 1]
        store = store.index_select(4, to_device(slots, store.device))
        return replace(self, store=store, ids=self.ids[row, slots][None])

    def grow(self, slots: int) -> None:
        if slots > self.store.shape[4]:
            store = self.store.new_empty(*self.store.shape[:4], slots, self.store.shape[5])
            store[..., : self.used, :] = self.store[..., : self.used, :]
            self.store = store

    def allocate(self, ids: Ints) -> slice:
        """The slots for these new tokens."""
        if self.used + ids.shape[1] > self.store.shape[4]:
            self.compact()
            self.grow(self.used + ids.shape[1])
        self.ids = np.concatenate([self.ids, ids], axis=1)
        return slice(self.used - ids.shape[1], self.used)


@dataclass
class KVCache:
    schedule: CacheSchedule
    groups: list[LayerGroupCache]
    raw: Ints
    """[batch]: the raw tokens so far. Positions follow this, and never the number of entries."""
    packed: list[QuantizedKV | None]
    """Each row's entries in fewer bits, which every later token sees."""
    queries: Tensor
    """[layers, batch, heads, up to `observes`, dim]. Each row's last token comes last."""
    rolling: Ints | None = None
    """[batch, 2]: how many of the first and of the latest tokens stay, under StreamingLLM."""
    observes: int = 0

    @classmethod
    def new(cls, model: Decoder, tokens: int, batch: int = 1) -> "KVCache":
        """Empty, for documents of up to so many raw tokens."""
        shape = model.architecture
        timeline = schedule_for(shape.attention, tokens)
        layers: dict[Pattern, list[int]] = {}
        for layer in range(shape.layers):
            pattern = timeline.patterns[pattern_index(layer, shape.layers, len(timeline.patterns))]
            layers.setdefault(pattern, []).append(layer)
        size, nothing = (2, batch, shape.kv_heads, 0, shape.head_dim), np.zeros((batch, 0), int)
        shelves = [
            LayerGroupCache(pattern, alike, model.embedding.new_empty(len(alike), *size), nothing)
            for pattern, alike in layers.items()
        ]
        queries = model.embedding.new_empty(shape.layers, batch, shape.heads, 0, shape.head_dim)
        return cls(timeline, shelves, np.zeros(batch, np.int64), [None] * batch, queries)

    @classmethod
    def stack(cls, caches: Sequence["KVCache"], room: int = 0, at_once: int = 1) -> "KVCache":
        """Copies caches of one row into a batch, with memory for `room` more raw tokens."""
        first, shelves = caches[0], []
        raw = np.concatenate([cache.raw for cache in caches])
        rolling = [cache.rolling for cache in caches if cache.rolling is not None]
        stacked = replace(
            first,
            raw=raw,
            packed=[cache.packed[0] for cache in caches],
            rolling=np.concatenate(rolling) if rolling else None,
            queries=_stack_queries([cache.queries for cache in caches]),
        )
        for alike in zip(*(cache.groups for cache in caches), strict=True):
            for shelf in alike:
                shelf.compact()
            ids = np.full((len(alike), max(shelf.used for shelf in alike)), -1)
            layers, _, _, heads, _, dim = alike[0].store.shape
            slots = stacked._slots(alike[0].pattern, ids.shape[1], room, at_once)
            store = alike[0].store.new_empty(layers, 2, len(alike), heads, slots, dim)
            for row, shelf in enumerate(alike):
                ids[row, : shelf.used] = shelf.ids[0]
                store[:, :, row, :, : shelf.used] = shelf.store[:, :, 0, :, : shelf.used]
                if shelf.used < ids.shape[1]:
                    store[:, :, row, :, shelf.used : ids.shape[1]].zero_()
            shelves.append(replace(alike[0], store=store, ids=ids))
        return replace(stacked, groups=shelves)

    def unstack(self) -> list["KVCache"]:
        """A cache for each row, which holds no memory of the others. One row is not copied."""
        if len(self.raw) == 1:
            return [self]
        return [
            replace(
                self,
                groups=[shelf.copy_row(row) for shelf in self.groups],
                raw=self.raw[[row]],
                packed=[self.packed[row]],
                queries=self.queries[:, row : row + 1].clone(),
                rolling=None if self.rolling is None else self.rolling[[row]],
            )
            for row in range(len(self.raw))
        ]

    def _slots(self, pattern: Pattern, used: int, room: int, at_once: int) -> int:
        start = int(self.raw.max())
        end = min(start + room, self.schedule.length)
        coming = len(self.schedule.between(start, end))
        if self.rolling is not None:
            return min(used + coming, int(self.rolling.sum(axis=1).max()) + SLACK)
        held = self.schedule.most_held(self.schedule.last_use[pattern], end)
        return min(used + coming, max(used, held) + 2 * at_once + SLACK)

    def reserve(self, room: int, at_once: int = 1) -> None:
        """Sets memory aside for so many more raw tokens, which will come `at_once` at a time."""
        for shelf in self.groups:
            shelf.grow(self._slots(shelf.pattern, shelf.used, room, at_once))

    def keep_rows(self, rows: list[int]) -> None:
        self.raw, self.packed = self.raw[rows], [self.packed[row] for row in rows]
        self.rolling = None if self.rolling is None else self.rolling[rows]
        index = to_device(np.array(rows), self.queries.device)
        self.queries = self.queries.index_select(1, index)
        for shelf in self.groups:
            shelf.store, shelf.ids = shelf.store.index_select(2, index), shelf.ids[rows]

    def evict_expired(self) -> None:
        """Empties the slots that no later token will see."""
        now = self.raw[:, None]
        for shelf in self.groups:
            stays = self.schedule.last_use[shelf.pattern][shelf.ids] >= now
            if self.rolling is not None:
                stays &= (shelf.ids < self.rolling[:, :1]) | (
                    shelf.ids >= now - self.rolling[:, 1:]
                )
            shelf.ids = np.where(stays, shelf.ids, -1)

    def nbytes(self) -> int:
        """The bytes of the tensors that hold its entries, without the free slots."""
        for shelf in self.groups:
            shelf.compact()
        plain = sum(shelf.store[..., : shelf.used, :].nbytes for shelf in self.groups)
        return plain + sum(packed.nbytes for packed in self.packed if packed)


def _stack_queries(rows: Sequence[Tensor]) -> Tensor:
    layers, _, heads, _, dim = rows[0].shape
    most = max(queries.shape[3] for queries in rows)
    stacked = rows[0].new_zeros(layers, len(rows), heads, most, dim)
    for row, queries in enumerate(rows):
        if count := queries.shape[3]:
            stacked[:, row, :, -count:] = queries[:, 0]
    return stacked
