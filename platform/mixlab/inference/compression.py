"""Applies a cache policy to one prompt: evicts down to the budget, then packs what is left."""

import bisect
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mixlab.errors import MixlabError
from mixlab.inference.cache import KVCache
from mixlab.inference.forward import shift_rope
from mixlab.inference.quantization import QuantizedKV, quantized_bytes
from mixlab.kernels.pointwise import widen
from mixlab.model.decoder import Decoder
from mixlab.model.placement import to_device
from mixlab.model.policies.policy import LayerKV, Policy


def entry_bytes(model: Decoder) -> int:
    """Of one token in a cache that is not compressed."""
    shape = model.architecture
    return 2 * shape.layers * shape.kv_heads * shape.head_dim * model.embedding.element_size()


def _fault(picked: object, layer: LayerKV, entries: int) -> str | None:
    """A policy may come from any package, and most of its slips would only bend the scores."""
    heads = len(layer.keys)
    if not isinstance(picked, Tensor) or picked.dtype != torch.long:
        return "did not return a tensor of int64 indices"
    if picked.ndim != 2 or len(picked) not in (1, heads):
        return f"returned the shape {list(picked.shape)}, not [{heads} or 1, entries]"
    count = picked.shape[1]
    if not 1 <= count <= entries:
        return f"kept {count} entries, where its budget is 1 to {entries}"
    if layer.earlier and count != layer.earlier[0].shape[1]:
        return f"kept {count} entries, and {layer.earlier[0].shape[1]} in the layers below"
    return None


def _policy_error(policy: Policy, layer: int, fault: str) -> MixlabError:
    return MixlabError(f"In layer {layer}, the cache policy '{policy.kind}' {fault}.")


def _check_indices(kept: Tensor, policy: Policy, tokens: int) -> None:
    """Check the sorted indices of all layers, with one read from the device."""
    faults = {
        f"kept an index outside 0 to {tokens - 1}": (kept < 0) | (kept >= tokens),
        "kept a token twice": kept.diff() == 0,
    }
    found = torch.stack([wrong.flatten(1).any(dim=1) for wrong in faults.values()], dim=1)
    for layer, fault in np.argwhere(found.cpu().numpy()):
        raise _policy_error(policy, layer, list(faults)[fault])


def select_tokens(cache: KVCache, policy: Policy, entries: int, seed: int = 0) -> Tensor:
    """The tokens that the policy keeps, in order: [layers, kv_heads, entries or fewer]."""
    (shelf,) = cache.groups
    keys = shelf.store[:, 0, 0, :, : shelf.used]
    if entries >= shelf.used:
        return torch.arange(shelf.used, device=keys.device).expand(keys.shape[:3])
    kept: list[Tensor] = []
    draw = torch.Generator().manual_seed(seed)
    for number, own in enumerate(keys):
        # Policies rank in fp32, since scores in bf16 would tie.
        layer = LayerKV(widen(own), widen(cache.queries[number, 0, :, -shelf.used :]), kept, draw)
        picked = policy.keep(layer, entries)
        if fault := _fault(picked, layer, entries):
            raise _policy_error(policy, number, fault)
        if picked.is_cpu and not own.is_cpu:
            picked = to_device(picked.numpy(), own.device)
        kept.append(picked.expand(len(own), -1).sort().values)
    _check_indices(stacked := torch.stack(kept), policy, shelf.used)
    return stacked


def _allowed(model: Decoder, policy: Policy, tokens: int, after: int, budget: int | None) -> int:
    """Entries. A budget in bytes covers the tokens that come `after` too."""
    if budget is None:
        return policy.entries_for(tokens + after * policy.rolls)  # the question rolls in too
    shape, each = model.architecture, entry_bytes(model)
    if policy.rolls:
        return max(1, budget // each)

    def size(entries: int) -> int:
        stored, plain = (entries, after) if after else (entries - 1, 1)
        if policy.bits is None:
            return (stored + plain) * each
        packed = quantized_bytes(shape.layers, shape.kv_heads, stored, shape.head_dim, policy.bits)
        return packed + plain * each

    return max(1, bisect.bisect_right(range(1, tokens + 1), budget, key=size))


@torch.inference_mode()
def compress_prompt(
    model: Decoder,
    cache: KVCache,
    policy: Policy,
    length: int,
    budget: int | None = None,
    seed: int = 0,
) -> KVCache:
    """A compressed copy of the cache of a prompt's start. The whole prompt has `length` tokens.

    If none of them is left to read, the copy ends before the last. Otherwise the first token of
    the answer would come from the whole cache, and an answer of one token would never suffer.
    """
    (whole,), tokens = cache.groups, int(cache.raw[0])
    after, budget = length - tokens, policy.bytes if budget is None else budget
    entries = _allowed(model, policy, tokens, after, budget)
    kept, raw = select_tokens(cache, policy, entries, seed), cache.raw
    if not after:
        kept, raw = kept[..., :-1], raw - 1
    store = whole.store.take_along_dim(kept[:, None, None, :, :, None], dim=4)
    shelf = replace(whole, store=store, ids=kept[0, :1].cpu().numpy())
    no_queries = cache.queries[..., :0, :].clone()
    cache = replace(cache, groups=[shelf], raw=raw, observes=0, queries=no_queries)
    sinks = policy.moving_sinks(entries)
    if policy.rolls:
        cache.rolling = np.array([[sinks, entries - sinks]])
    elif policy.bits and shelf.used:
        keys, values = store[:, :, 0].unbind(1)
        first = keys[:, :, :sinks].transpose(1, 2)
        first.copy_(shift_rope(model, first, (raw - shelf.used).repeat(first.shape[1])))
        cache.packed = [QuantizedKV.of(keys, values, policy.bits)]
        shelf.store, shelf.ids = store[..., :0, :].clone(), shelf.ids[:, :0]
    return cache
