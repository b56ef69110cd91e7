"""Launches the Triton kernels: block sizes, tuning, block lists and autograd."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from mixlab.kernels import triton_kernels
from mixlab.kernels.blocks import Ints, block_lists, classify_blocks, padded_bounds
from mixlab.kernels.spans import Spans

MAX_DIM = 128
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def block_sizes(kernel: str, dtype: torch.dtype) -> tuple[int, int]:
    """(queries, keys). A program owns a long block, and walks over short ones."""
    owned, walked = (64, 32) if dtype == torch.float32 else (128, 64)
    return (walked, owned) if kernel == "backward_keys" else (owned, walked)


def tunings(dtype: torch.dtype) -> list[dict[str, int]]:
    """What Triton times on first use. It keeps the winner on disk, so later runs use the same."""
    pairs = [(8, 1), (8, 2)] if dtype == torch.float32 else [(4, 2), (8, 2), (4, 3), (8, 3)]
    return [{"num_warps": warps, "num_stages": stages} for warps, stages in pairs]


def constants(kernel: str, q: Tensor, k: Tensor, ranges: int) -> dict[str, int]:
    block_q, block_k = block_sizes(kernel, q.dtype)
    return {
        "HEADS": q.shape[1],
        "GROUP": q.shape[1] // k.shape[1],
        "RANGES": ranges,
        "DIM": q.shape[3],
        "PADDED": max(16, triton.next_power_of_2(q.shape[3])),
        "BLOCK_Q": block_q,
        "BLOCK_K": block_k,
    }


@cache
def _tuned(kernel: str, dtype: torch.dtype, device: str) -> Any:
    function = getattr(triton_kernels, kernel)
    if device == "cpu":  # the interpreter, which has nothing to tune
        return function
    configs = [triton.Config({}, **tuning) for tuning in tunings(dtype)]
    return triton.autotune(configs, key=["DIM", "GROUP", "RANGES"], cache_results=True)(function)


def _lists(
    ranges: Ints, keys: int, sizes: tuple[int, int], by_key: bool, device: torch.device
) -> list[Tensor]:
    full, partial = classify_blocks(ranges, keys, *sizes)
    if by_key:
        full, partial = full.swapaxes(1, 2), partial.swapaxes(1, 2)
    return [torch.from_numpy(x).to(device, non_blocking=True) for x in block_lists(full, partial)]


def _bounds(ranges: Ints, dtype: torch.dtype, device: torch.device) -> Tensor:
    padded = padded_bounds(ranges, block_sizes("forward", dtype)[0])
    return torch.from_numpy(padded).to(device, non_blocking=True)


def _launch(kernel: str, q: Tensor, k: Tensor, v: Tensor, spans: Spans, *others: Tensor) -> None:
    (batch, heads, queries, dim), (kv_heads, keys) = q.shape, k.shape[1:3]
    sizes, by_key = block_sizes(kernel, q.dtype), kernel == "backward_keys"
    ranges = spans.tiling(_bounds, q.dtype, q.device)
    if by_key:
        grid = (triton.cdiv(keys, sizes[1]), kv_heads, batch)
    else:
        grid = (triton.cdiv(queries, sizes[0]), heads, batch)
    with torch.cuda.device_of(q):
        _tuned(kernel, q.dtype, q.device.type)[grid](
            *(q, k, v, *others, ranges),
            *spans.tiling(_lists, keys, sizes, by_key, q.device),
            *(stride for x in (q, k, v) for stride in x.stride()[:3]),
            *(queries, keys, ranges.shape[2], dim**-0.5),
            **constants(kernel, q, k, spans.ranges.shape[2]),
        )


def _token_major(like: Tensor) -> Tensor:
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
        padded_queries = spans.tiling(_bounds, q.dtype, q.device).shape[2]
        out, lse = _token_major(q), q.new_empty(*q.shape[:2], padded_queries, dtype=torch.float32)
        _launch("forward", q, k, v, spans, out, lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.spans = spans
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        grad, delta = grad.transpose(1, 2).contiguous(), torch.empty_like(lse)
        dq, dk, dv = _token_major(q), _token_major(k), _token_major(v)
        _launch("backward_queries", q, k, v, ctx.spans, out, grad, dq, lse, delta)
        _launch("backward_keys", q, k, v, ctx.spans, grad, dk, dv, lse, delta)
        return dq, dk, dv, None


def triton_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    if q.dtype not in DTYPES or q.shape[3] > MAX_DIM:
        raise ValueError(
            f"The Triton kernel takes bf16, fp16 or fp32 and heads of up to {MAX_DIM}, "
            f"not {q.dtype} and {q.shape[3]}."
        )
    attend: Callable[..., Tensor] = _Attention.apply
    return attend(q, k, v, spans)
