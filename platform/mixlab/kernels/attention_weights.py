"""The dense attention probabilities, for cache policies and analyses that look at them."""

import torch
from torch import Tensor

from mixlab.kernels.pointwise import widen


def attention_weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """Return the attention probabilities in at least fp32.

    q: [..., heads, queries, dim]; k: [..., kv_heads, keys, dim]
    """
    q, k = widen(q), widen(k)
    grouped = torch.unflatten(q, -3, (k.shape[-3], -1))
    scores: Tensor = (grouped @ k.unsqueeze(-3).mT).flatten(-4, -3) / q.shape[-1] ** 0.5
    return (scores if mask is None else scores + mask).softmax(dim=-1)
