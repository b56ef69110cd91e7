"""Reads prompts into caches, in batches. What several prompts start with is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mixlab.errors import InputError
from mixlab.inference.batching import BatchLimits, batch_limits, batches
from mixlab.inference.cache import KVCache
from mixlab.inference.compression import compress_prompt, entry_bytes
from mixlab.inference.forward import forward_prompts
from mixlab.inference.prefixes import common_prefix_length
from mixlab.model.decoder import Decoder
from mixlab.model.policies.policy import Policy

MIN_SHARED = 16  # fewer tokens are read again in less time than a pass of their own takes


class Prompt(NamedTuple):
    ids: Sequence[int]
    context: int | None = None
    """The tokens before its question. By default all but the last."""
    budget: int | None = None
    """Bytes, in place of the policy's own budget."""
    seed: int = 0


class PrefillResult(NamedTuple):
    """It may be shared: go on from a copy, by `KVCache.stack`."""

    cache: KVCache
    state: Tensor
    """The last token's."""


@dataclass(eq=False)
class _Prefix:
    """The first `length` of these tokens, which go on from their parent's."""

    ids: Sequence[int]
    length: int
    parent: "_Prefix | None" = None
    result: PrefillResult | None = None


@torch.inference_mode()
def prefill(
    model: Decoder, prompts: Sequence[Prompt], room: int, policy: Policy | None = None
) -> Iterator[tuple[int, PrefillResult]]:
    """Gives each prompt's number and result, in an order of its own. Up to `room` tokens follow."""
    if policy and (kind := model.architecture.attention.kind) != "full":
        raise InputError(f"a cache policy needs full attention, and this model's is {kind}.")
    hidden = policy is not None and policy.question == "hidden"
    whole = [
        list(ids[: min(len(ids) - 1, len(ids) if context is None else context)] if hidden else ids)
        for ids, context, _, _ in prompts
    ]
    empty = KVCache.new(model, max((len(prompt.ids) for prompt in prompts), default=1) + room)
    empty.observes = policy.observes if policy else 0
    root = _Prefix((), 0, result=PrefillResult(empty, model.embedding.new_empty(0)))
    limits, each = batch_limits(model), entry_bytes(model)
    waiting: dict[int, _Prefix] = {}
    size = 0
    for number, prefix, new_tokens in _prefix_tree(root, whole):
        waiting[number], size = prefix, size + max(new_tokens, len(prompts[number].ids)) * each
        if size >= limits.batch_bytes or len(waiting) >= 4 * limits.rows:
            yield from _read(model, prompts, waiting, policy, limits)
            waiting, size = {}, 0
    yield from _read(model, prompts, waiting, policy, limits)


def _read(
    model: Decoder,
    prompts: Sequence[Prompt],
    prefixes: dict[int, _Prefix],
    policy: Policy | None,
    limits: BatchLimits,
) -> list[tuple[int, PrefillResult]]:
    """Compute these prompts' prefixes a level of the tree at a time, and apply the policy."""
    while level := list(dict.fromkeys(filter(None, map(_next_to_read, prefixes.values())))):
        parents = [_result(prefix.parent).cache for prefix in level]
        ends = [prefix.ids[: prefix.length] for prefix in level]
        for prefix, result in zip(level, _extend(model, parents, ends, limits), strict=True):
            prefix.result, prefix.parent = result, None
    results = [_result(prefix) for prefix in prefixes.values()]
    if policy:
        own = [prompts[number] for number in prefixes]
        caches = [
            compress_prompt(model, result.cache, policy, len(ids), budget, seed)
            for result, (ids, _, budget, seed) in zip(results, own, strict=True)
        ]
        results = _extend(model, caches, [prompt.ids for prompt in own], limits)
    return list(zip(prefixes, results, strict=True))


def _result(prefix: _Prefix | None) -> PrefillResult:
    assert prefix is not None
    assert prefix.result is not None
    return prefix.result


def _next_to_read(prefix: _Prefix) -> _Prefix | None:
    """The shortest of this prefix and its ancestors that has no result yet."""
    while prefix.parent and prefix.parent.result is None:
        prefix = prefix.parent
    return prefix if prefix.result is None else None


def _extend(
    model: Decoder, caches: Sequence[KVCache], texts: Sequence[Sequence[int]], limits: BatchLimits
) -> list[PrefillResult]:
    """Copies of the caches that have read on to the ends of their texts."""
    rests = [ids[int(cache.raw[0]) :] for cache, ids in zip(caches, texts, strict=True)]
    lengths, each = [len(rest) for rest in rests], entry_bytes(model)
    sizes = [cache.nbytes() + n * each for cache, n in zip(caches, lengths, strict=True)]
    results: dict[int, PrefillResult] = {}
    for batch in batches(lengths, sizes, limits):
        longest = max(lengths[row] for row in batch)
        cache = KVCache.stack([caches[row] for row in batch], longest, min(longest, limits.tokens))
        states = forward_prompts(model, cache, [rests[row] for row in batch], chunk=limits.tokens)
        results.update(zip(batch, map(PrefillResult, cache.unstack(), states), strict=True))
    return [results[row] for row in range(len(caches))]


def _prefix_tree(root: _Prefix, texts: Sequence[list[int]]) -> Iterator[tuple[int, _Prefix, int]]:
    """Each text's number and node, and the tokens that the caches of its new nodes will hold.

    Texts come in sorted order, so only the path to the latest one has to be kept.
    """
    order = sorted(range(len(texts)), key=texts.__getitem__)
    shared = [common_prefix_length(texts[one], texts[other]) for one, other in pairwise(order)]
    path = [root]
    for place, number in enumerate(order):
        ids = texts[number]
        while path[-1].length > (shared[place - 1] if place else 0):
            path.pop()
        forks = _forks(shared, place, path[-1].length, len(ids))
        for fork in forks:
            path.append(_Prefix(ids, fork, path[-1]))
        if path[-1].length == len(ids):
            yield number, path[-1], sum(forks)
        else:
            yield number, _Prefix(ids, len(ids), path[-1]), sum(forks) + len(ids)


def _forks(shared: Sequence[int], place: int, known: int, length: int) -> list[int]:
    """The lengths at which later prompts part from this one, beyond what is `known` already."""
    forks: list[int] = []
    for common in (shared[later] for later in range(place, len(shared))):
        if common <= known or (common < known + MIN_SHARED and common < length):
            break
        if not forks or common < forks[-1]:
            forks.append(common)
    kept = [known]
    for fork in reversed(forks):
        kept += [fork] * (fork >= kept[-1] + MIN_SHARED or fork == length)
    return kept[1:]
