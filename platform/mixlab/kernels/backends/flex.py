"""Span attention through PyTorch's FlexAttention, which has a backward pass only on a GPU.

FlexAttention does not offer its backward pass alone, so `backward` runs the forward pass again.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from mixlab.kernels.blocks import Ints, classify_blocks, padded_bounds
from mixlab.kernels.passes import Gradients, Heads, plain_autograd
from mixlab.kernels.spans import Spans
from mixlab.kernels.transfer import DeviceTables

BLOCK = 128
LISTS = [
    f"{kind}{side}_{part}"
    for side in ("kv", "q")
    for kind in ("", "full_")
    for part in ("num_blocks", "indices")
]


def _tables(ranges: Ints, keys: int, device: torch.device) -> DeviceTables:
    """Return the ranges and the LISTS. `create_block_mask` would visit every query-key pair."""
    full, partial = classify_blocks(ranges, keys, BLOCK, BLOCK)
    arrays = [padded_bounds(ranges, BLOCK)]
    for blocks in (partial, full, partial.swapaxes(1, 2), full.swapaxes(1, 2)):
        number, order = blocks.sum(axis=-1), np.argsort(~blocks, axis=-1, kind="stable")
        arrays += [table[:, None].astype(np.int32, "C") for table in (number, order)]
    return DeviceTables(arrays, device)


def prepare(spans: Spans, heads: Heads, keys: int) -> DeviceTables:
    return spans.tiling(_tables, keys, heads.device)


def block_mask(tables: DeviceTables, queries: int, keys: int) -> flex.BlockMask:
    bounds, *lists = tables.on_device()
    edges = bounds.shape[1]

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        inside = (key >= bounds[row, 0, query]) & (key < bounds[row, 1, query])
        for start in range(2, edges, 2):
            inside = inside | (key >= bounds[row, start, query]) & (
                key < bounds[row, start + 1, query]
            )
        return inside

    named: dict[str, Any] = dict(zip(LISTS, lists, strict=True))
    return flex.BlockMask((queries, keys), BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees, **named)


@cache
def _compiled() -> Callable[..., Tensor]:
    # As one graph or not at all: uncompiled, FlexAttention builds all the scores.
    compiled: Callable[..., Tensor] = torch.compile(flex.flex_attention, fullgraph=True)
    return compiled


def flex_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    """Run FlexAttention under its own autograd node."""
    mask = block_mask(prepare(spans, Heads.of(q, k), k.shape[2]), q.shape[2], k.shape[2])
    # A reused worker meets more kinds of heads than the compiler allows one function by default.
    with torch._dynamo.config.patch(recompile_limit=256):
        return _compiled()(q, k, v, block_mask=mask, enable_gqa=q.shape[1] != k.shape[1])


def forward(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> tuple[Tensor, Tensor]:
    """Return the output, and zeros for the log-sum-exp, which `backward` does not read."""
    lse = q.new_zeros(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    with plain_autograd():  # which compiling needs, though no gradient is taken
        return flex_attention(q.detach(), k.detach(), v.detach(), spans), lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spans: Spans
) -> Gradients:
    with plain_autograd():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        dq, dk, dv = torch.autograd.grad(flex_attention(q, k, v, spans), (q, k, v), grad)
    return dq, dk, dv
