"""Span attention as dense attention per tile, merged by log-sum-exp.

Time follows the visible pairs, and memory is linear in the length.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mixlab.kernels.dense import TileOperator, tile_operator
from mixlab.kernels.spans import Spans
from mixlab.kernels.tiles import Tile, cut_tiles


def tiled_attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, operator: TileOperator | None = None
) -> Tensor:
    tiles = spans.tiling(cut_tiles, q.dtype, q.device)
    attend: Callable[..., Tensor] = _Tiled.apply
    return attend(q, k, v, tiles, operator or tile_operator(q.device))


def _keys_of(x: Tensor, tile: Tile) -> Tensor:
    parts = [x[tile.rows, :, keys] for keys in tile.keys]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


def _add_to_keys(total: Tensor, gradient: Tensor, tile: Tile) -> None:
    parts = gradient.split_with_sizes([keys.stop - keys.start for keys in tile.keys], dim=2)
    for keys, part in zip(tile.keys, parts, strict=True):
        total[tile.rows, :, keys].add_(part)


def _accumulator(x: Tensor) -> Tensor:
    """Zeros in at least float32, laid out as x is, which spares its next user a copy."""
    return torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[Tile], operator: TileOperator
    ) -> Tensor:
        out = _accumulator(q)
        # The lowest finite number stands for "no keys yet": with -inf, merging would give NaN.
        nothing = torch.finfo(out.dtype).min
        lse = _accumulator(q[..., 0]).fill_(nothing)
        for tile in tiles:
            at = (tile.rows, slice(None), tile.queries)
            mask, blind = tile.mask(q)
            part, part_lse = operator.forward(
                q[at], _keys_of(k, tile), _keys_of(v, tile), attn_mask=mask
            )
            if blind is not None:
                part_lse.masked_fill_(blind, nothing)
            if tile.first:
                out[at], lse[at] = part, part_lse
            else:
                out[at].lerp_(part.to(out.dtype), torch.sigmoid(part_lse - lse[at])[..., None])
                lse[at] = torch.logaddexp(lse[at], part_lse)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.tiles, ctx.operator = tiles, operator
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        dq, dk, dv = _accumulator(q), _accumulator(k), _accumulator(v)
        for tile in ctx.tiles:
            at = (tile.rows, slice(None), tile.queries)
            keys, values = _keys_of(k, tile), _keys_of(v, tile)
            part_dq, part_dk, part_dv = ctx.operator.backward(
                grad[at], q[at], keys, values, out[at], lse[at], attn_mask=tile.mask(q)[0]
            )
            dq[at].add_(part_dq)
            _add_to_keys(dk, part_dk, tile)
            _add_to_keys(dv, part_dv, tile)
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None
