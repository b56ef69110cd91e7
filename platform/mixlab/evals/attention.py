"""Where each layer's attention goes while the model answers, after arXiv 2501.18795."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mixlab.inference.batching import batch_limits
from mixlab.inference.cache import KVCache
from mixlab.inference.forward import forward_cached, forward_prompts
from mixlab.model.decoder import Decoder
from mixlab.model.layouts.layout import Ints
from mixlab.model.placement import to_device

BEGIN = 10
MEASURES = ("begin", "needle", "context", "question", "entropy")
"""Four shares that sum to 1, and the entropy in nats."""


class AttentionProbe(NamedTuple):
    ids: Sequence[int]
    """A prompt and its answer."""
    needle: tuple[int, int]
    question: int
    """The token at which it starts."""


@torch.inference_mode()
def attention_profile(model: Decoder, probe: AttentionProbe) -> list[list[float]]:
    """[layers, MEASURES], averaged over heads and the tokens of the question and the answer.

    A gist counts for the last token of its unit, and a layout's sinks for the beginning.
    """
    cache = KVCache.new(model, len(probe.ids))
    timeline, tokens = cache.schedule, np.arange(len(probe.ids))
    span = np.where(tokens < BEGIN, 0, 2)
    span[slice(*probe.needle)], span[probe.question :] = 1, 3
    sums = model.embedding.new_zeros(len(model.blocks), len(MEASURES), dtype=torch.float64)

    def watch(layer: int, weights: Tensor, queries: Ints, keys: Ints) -> None:
        raw = to_device(np.flatnonzero(queries[0] >= len(timeline.added)), sums.device)
        paid = weights[0].index_select(1, raw).double()
        spans = to_device(span[timeline.created_at[keys[0].clip(min=0)]], sums.device)
        sums[layer].index_add_(0, spans, paid.mean(dim=0).sum(dim=0))
        sums[layer, -1] += torch.special.entr(paid).sum(dim=2).mean(dim=0).sum()

    forward_prompts(model, cache, [probe.ids[: probe.question]], chunk=batch_limits(model).tokens)
    forward_cached(model, cache, [probe.ids[probe.question :]], chunk=32, watcher=watch)
    profile: list[list[float]] = (sums / (len(probe.ids) - probe.question)).tolist()
    return profile
