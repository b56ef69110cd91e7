"""Runs the decoder over new tokens, given the cache of those before them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mixlab.inference.cache import KVCache, LayerGroupCache
from mixlab.inference.cache_attention import MaskedAttention, SpanAttention
from mixlab.kernels.attention_weights import attention_weights
from mixlab.kernels.linear import linear
from mixlab.kernels.pointwise import widen
from mixlab.model.block import Block, RotaryEmbedding
from mixlab.model.decoder import Decoder
from mixlab.model.layouts.layout import Ints
from mixlab.model.placement import to_device

CHUNK = 1024
MASKED_QUERIES = 32  # up to so many, tiles would be mostly empty and a dense mask is small

AttentionHook = Callable[[int, Tensor, Ints, Ints], None]
"""Takes a layer, its attention [batch, heads, queries, keys], and the queries' and keys' ids."""


@torch.inference_mode()
def forward_cached(
    model: Decoder,
    cache: KVCache,
    rows: Sequence[Sequence[int]],
    *,
    chunk: int = CHUNK,
    watcher: AttentionHook | None = None,
) -> Tensor:
    """The final states of each row's next raw tokens: [batch, longest row, width]."""
    states = list(_passes(model, cache, rows, chunk, watcher))
    return torch.cat(states, dim=1) if len(states) > 1 else states[0]


@torch.inference_mode()
def forward_prompts(
    model: Decoder, cache: KVCache, rows: Sequence[Sequence[int]], *, chunk: int = CHUNK
) -> Tensor:
    """As `forward_cached`, but it holds only the state of each row's last token: [batch, width]."""
    last = model.embedding.new_empty(len(rows), model.architecture.width)
    ends = np.array([len(row) - 1 for row in rows])
    for states in _passes(model, cache, rows, chunk, None):
        if len(ending := np.flatnonzero((ends >= 0) & (ends < states.shape[1]))):
            row, token = to_device(np.stack([ending, ends[ending]]), last.device).unbind()
            last[row] = states[row, token]
        ends = ends - states.shape[1]
    return last


def output_logits(states: Tensor, weight: Tensor) -> Tensor:
    """[tokens, vocabulary], in at least fp32 whatever the precision of the product."""
    if states.is_cuda and states.dtype == torch.bfloat16:
        # The sums are made in fp32. Rounded to bf16, logits above 16 would tie within 0.125.
        return torch.mm(states, weight.T, out_dtype=torch.float32)
    return widen(linear(states, weight))


def _passes(
    model: Decoder,
    cache: KVCache,
    rows: Sequence[Sequence[int]],
    chunk: int,
    watcher: AttentionHook | None,
) -> Iterator[Tensor]:
    longest = max(map(len, rows))
    chunk = 1 if cache.rolling is not None else chunk  # each token sees the sinks elsewhere
    if longest > chunk:
        cache.reserve(longest, chunk)
    for at in range(0, longest, chunk):
        yield _pass(model, cache, [row[at : at + chunk] for row in rows], watcher)


def _pass(
    model: Decoder, cache: KVCache, rows: Sequence[Sequence[int]], watcher: AttentionHook | None
) -> Tensor:
    timeline, place = cache.schedule, partial(to_device, device=model.embedding.device)
    counts = np.array([len(row) for row in rows])
    coming = [timeline.between(*span) for span in zip(cache.raw, cache.raw + counts, strict=True)]
    ids = np.full((len(rows), max(map(len, coming))), -1)
    for row, each in enumerate(coming):
        ids[row, : len(each)] = each
    is_raw, tokens = ids >= len(timeline.added), np.zeros_like(ids)
    tokens[is_raw] = [token for row in rows for token in row]
    x = functional.embedding(place(tokens), model.embedding)
    if model.added is not None and (is_added := (ids >= 0) & ~is_raw).any():
        index = place(np.stack([*np.nonzero(is_added), timeline.added[ids[is_added]]]))
        x[index[0], index[1]] = model.added[index[2]]
    rotation = RotaryEmbedding.of(place(timeline.positions[ids]), model.architecture)

    packed = np.array([each.entries if each else 0 for each in cache.packed])
    masked = watcher is not None or ids.shape[1] <= MASKED_QUERIES
    places: dict[int, tuple[LayerGroupCache, int, slice, MaskedAttention | SpanAttention]] = {}
    for shelf in cache.groups:
        slots = shelf.allocate(ids)
        ranges, keys = _ranges_and_keys(shelf, ids, packed)
        attend = (MaskedAttention if masked else SpanAttention)(model, ranges, keys)
        places |= {layer: (shelf, n, slots, attend) for n, layer in enumerate(shelf.layers)}
    latest = place(_latest_queries(cache, counts))[:, None, :, None] if cache.observes else None
    observed = []
    with _sinks_moved_up(model, cache):
        for layer, block in enumerate(model.blocks):
            assert isinstance(block, Block)
            shelf, number, slots, attend = places[layer]
            q, k, v = block.project(x, rotation if shelf.pattern.rope else None)
            q, entries = q.transpose(1, 2), shelf.store[number, ..., : slots.stop, :]
            entries[0, :, :, slots], entries[1, :, :, slots] = k.transpose(1, 2), v.transpose(1, 2)
            if packed.any():
                entries = torch.cat([_unpacked(cache, layer, packed, entries), entries], dim=3)
            if latest is not None:
                observed.append(torch.cat([cache.queries[layer], q], 2).take_along_dim(latest, 2))
            if watcher:
                assert isinstance(attend, MaskedAttention)
                watcher(layer, attention_weights(q, entries[0], attend.mask), ids, shelf.ids)
            x, _ = block.mix(x, attend(q, entries).transpose(1, 2))
    if observed:
        cache.queries = torch.stack(observed)
    cache.raw = cache.raw + counts
    cache.evict_expired()
    if model.added is not None:
        raw_first = np.argsort(~is_raw, axis=1, kind="stable")[:, : counts.max()]
        x = x.take_along_dim(place(raw_first)[..., None], dim=1)
    states: Tensor = model.norm(x)
    return states


def _ranges_and_keys(shelf: LayerGroupCache, ids: Ints, packed: Ints) -> tuple[Ints, Ints]:
    """The ids that each new token sees, and those in the slots. Packed entries come first."""
    keys, longest = shelf.ids, int((ids >= 0).sum(axis=1).argmax())
    earlier = keys[:, : -ids.shape[1]]
    if len(ids) > 1 and ((ids == ids[longest]) | (ids < 0)).all() and (earlier == earlier[0]).all():
        # No token sees a later one, so padding may stand for the longest row's tokens. Rows are
        # then alike and share their tiles, and fresh rows under full attention are plainly causal.
        ids, keys = (each[[longest] * len(each)] for each in (ids, keys))
    if packed.any():  # they stand for the first token, which all later ones see
        stored = np.where(np.arange(packed.max()) < packed[:, None], 0, -1)
        keys = np.concatenate([stored, keys], axis=1)
    return shelf.pattern.ranges[0, ids] * (ids >= 0)[..., None, None], keys


def _latest_queries(cache: KVCache, counts: Ints) -> Ints:
    """[batch, up to `observes`]: indices into the queries that are held and the new ones."""
    kept = min(cache.observes, int((cache.raw + counts).max()))
    latest: Ints = (cache.queries.shape[3] + counts[:, None] + np.arange(-kept, 0)).clip(min=0)
    return latest


def _unpacked(cache: KVCache, layer: int, counts: Ints, like: Tensor) -> Tensor:
    """Only one layer is ever held at full width."""
    entries = like.new_zeros(*like.shape[:3], int(counts.max()), like.shape[4])
    for row, packed in enumerate(cache.packed):
        if packed:
            entries[:, row, :, : packed.entries] = packed.dequantize(layer)
    return entries


def shift_rope(model: Decoder, keys: Tensor, by: Ints) -> Tensor:
    """keys: [..., tokens, kv_heads, dim], as they would be so many positions later."""
    return RotaryEmbedding.of(to_device(by, keys.device), model.architecture, gain=1).apply(keys)


@contextmanager
def _sinks_moved_up(model: Decoder, cache: KVCache) -> Iterator[None]:
    """StreamingLLM counts positions within the cache. RoPE sees only distances, so it is the same
    to move the sinks up to the window, which turns a few keys instead of all."""
    if cache.rolling is None:
        yield
        return
    (shelf,) = cache.groups
    evicted = cache.raw - (shelf.ids[:, :-1] >= 0).sum(axis=1)
    rows, slots = np.nonzero((shelf.ids[:, :-1] >= 0) & (shelf.ids[:, :-1] < cache.rolling[:, :1]))
    keys = shelf.store[:, 0].transpose(2, 3)
    at = to_device(np.stack([rows, slots]), keys.device)
    sinks = keys[:, at[0], at[1]]
    keys[:, at[0], at[1]] = shift_rope(model, sinks, evicted[rows])
    yield
    keys[:, at[0], at[1]] = sinks
