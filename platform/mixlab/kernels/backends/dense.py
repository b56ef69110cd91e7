"""Dense attention within one tile, with the log-sum-exp by which tiles are merged.

On the CPU this is PyTorch's flash operator. That operator is private, so it is named here
alone, and plain matrix products stand in on other devices.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class TileOperator(NamedTuple):
    forward: Callable[..., tuple[Tensor, Tensor]]
    """(q, k, v, attn_mask=) -> out, log-sum-exp. Both are finite for a query that sees nothing."""
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]
    """(grad, q, k, v, out, log-sum-exp, attn_mask=) -> dq, dk, dv, given the merged results."""


def tile_operator(device: torch.device) -> TileOperator:
    name = "_scaled_dot_product_flash_attention_for_cpu"
    if device.type != "cpu":
        return PORTABLE
    backward = getattr(torch.ops.aten, f"{name}_backward").default
    return TileOperator(
        getattr(torch.ops.aten, name).default,
        lambda *tensors, attn_mask: backward(*tensors, 0.0, False, attn_mask=attn_mask),
    )


def _group_heads(x: Tensor, kv_heads: int) -> Tensor:
    """Reshape to [batch, kv_heads, group, length, dim], in at least fp32."""
    return torch.unflatten(x.to(torch.promote_types(x.dtype, torch.float32)), 1, (kv_heads, -1))


def _scores(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    scores: Tensor = q @ k.mT * q.shape[-1] ** -0.5
    return scores if mask is None else scores + mask


def _forward(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    q, k, v = (_group_heads(x, k.shape[1]) for x in (q, k, v))
    scores = _scores(q, k, attn_mask)
    lse = scores.logsumexp(dim=-1)
    lse = lse.masked_fill(lse == -torch.inf, 0)
    return ((scores - lse[..., None]).exp() @ v).flatten(1, 2), lse.flatten(1, 2)


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    attn_mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    grad, q, k, v, out, lse = (_group_heads(x, k.shape[1]) for x in (grad, q, k, v, out, lse))
    weights = (_scores(q, k, attn_mask) - lse[..., None]).exp()
    dscores = weights * (grad @ v.mT - (grad * out).sum(dim=-1, keepdim=True))
    dscores *= q.shape[-1] ** -0.5
    return (dscores @ k).flatten(1, 2), (dscores.mT @ q).sum(dim=2), (weights.mT @ grad).sum(dim=2)


PORTABLE = TileOperator(_forward, _backward)
