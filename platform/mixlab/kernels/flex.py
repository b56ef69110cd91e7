"""Span attention through PyTorch's FlexAttention, which has a backward pass only on a GPU."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from mixlab.kernels.blocks import Flags, Ints, classify_blocks, padded_bounds
from mixlab.kernels.spans import Spans

BLOCK = 128


def block_mask(ranges: Ints, keys: int, device: torch.device) -> flex.BlockMask:
    """Built from the ranges, since `create_block_mask` would visit every query-key pair."""
    bounds = torch.from_numpy(padded_bounds(ranges, BLOCK)).to(device)
    count = ranges.shape[2]

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        inside = (key >= bounds[row, 0, query]) & (key < bounds[row, 1, query])
        for start in range(2, 2 * count, 2):
            inside = inside | (key >= bounds[row, start, query]) & (
                key < bounds[row, start + 1, query]
            )
        return inside

    def listed(blocks: Flags) -> tuple[Tensor, Tensor]:
        number, order = blocks.sum(axis=-1), np.argsort(~blocks, axis=-1, kind="stable")
        return _on(number, device), _on(order, device)

    full, partial = classify_blocks(ranges, keys, BLOCK, BLOCK)
    return flex.BlockMask.from_kv_blocks(
        *listed(partial),
        *listed(full),
        BLOCK_SIZE=BLOCK,
        mask_mod=sees,
        seq_lengths=(ranges.shape[1], keys),
    )


def _on(table: Ints, device: torch.device) -> Tensor:
    return torch.from_numpy(table.astype(np.int32)[:, None]).to(device)


@cache
def _compiled() -> Callable[..., Tensor]:
    # As one graph or not at all: uncompiled, FlexAttention builds all the scores.
    compiled: Callable[..., Tensor] = torch.compile(flex.flex_attention, fullgraph=True)
    return compiled


def flex_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    mask = spans.tiling(block_mask, k.shape[2], q.device)
    # A reused worker meets more kinds of heads than the compiler allows one function by default.
    with torch._dynamo.config.patch(recompile_limit=256):
        return _compiled()(q, k, v, block_mask=mask, enable_gqa=q.shape[1] != k.shape[1])
