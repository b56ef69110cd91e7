"""Attention on packed causal rows through PyTorch's variable-length flash operator.

The operator is private, but its public wrapper does not offer the two passes apart. Its backward
pass adds with atomics, so gradients may differ in their last bits from run to run.
"""

from typing import Any

import torch
from torch import Tensor

from mixlab.kernels.blocks import Ints
from mixlab.kernels.passes import Gradients, Heads
from mixlab.kernels.segments import Segments, find_segments
from mixlab.kernels.spans import Spans
from mixlab.kernels.transfer import DeviceTables


class FlashCall:
    """The description of a batch that the flash operator takes in both of its passes."""

    def __init__(self, ranges: Ints, keys: int, device: torch.device) -> None:
        segments = find_segments(ranges, keys)
        if segments is None:
            raise ValueError(
                "The flash kernel takes only packed causal rows, with at most one size of window "
                "and as many queries as keys. These ranges need the triton or flex kernel."
            )
        self.segments: Segments = segments
        padding = [] if segments.padding is None else [segments.padding[:, None, None]]
        self._tables = DeviceTables([segments.cumulative, *padding], device)

    def arguments(self) -> tuple[Any, ...]:
        """Return the cumulative and the longest lengths, a dropout of 0, and `is_causal`."""
        cumulative, longest = self._tables.on_device()[0], self.segments.longest
        return cumulative, cumulative, longest, longest, 0.0, self.segments.window is None

    def window(self) -> dict[str, int]:
        """The operator counts the keys on either side of the query's own, and -1 means all."""
        return {"window_size_left": (self.segments.window or 0) - 1, "window_size_right": 0}

    def zero_padding(self, x: Tensor) -> Tensor:
        """Zero the output or gradient of padding, which the operator treats as a document."""
        if self.segments.padding is None:
            return x
        return x.masked_fill(self._tables.on_device()[1], 0)


def prepare(spans: Spans, heads: Heads, keys: int) -> FlashCall:
    return spans.tiling(FlashCall, keys, heads.device)


def _join_rows(x: Tensor) -> Tensor:
    """Reshape [batch, heads, length, dim] to [batch x length, heads, dim]."""
    return x.transpose(1, 2).flatten(0, 1)


def _split_rows(x: Tensor, batch: int) -> Tensor:
    return torch.unflatten(x, 0, (batch, -1)).transpose(1, 2)


def forward(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> tuple[Tensor, Tensor]:
    call = prepare(spans, Heads.of(q, k), k.shape[2])
    out, lse, *_ = torch.ops.aten._flash_attention_forward.default(
        *map(_join_rows, (q, k, v)), *call.arguments(), False, **call.window()
    )
    # The operator's log-sum-exp is [heads, batch x length].
    return _split_rows(call.zero_padding(out), len(q)), _split_rows(lse.T, len(q))


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spans: Spans
) -> Gradients:
    call = prepare(spans, Heads.of(q, k), k.shape[2])
    no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
    dq, dk, dv = torch.ops.aten._flash_attention_backward.default(
        call.zero_padding(_join_rows(grad)).contiguous(),
        *map(_join_rows, (q, k, v, out)),
        _join_rows(lse).T.contiguous(),
        *call.arguments(),
        *no_dropout,
        **call.window(),
    )
    return _split_rows(dq, len(q)), _split_rows(dk, len(q)), _split_rows(dv, len(q))
