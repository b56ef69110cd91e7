"""The output layer and cross-entropy in one, a chunk of tokens at a time.

The logits of a whole batch never exist: each chunk's gradients are taken while its logits are
still at hand, and only they are kept for the backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CPU_CHUNK = 1 << 21  # logits per chunk: about what the last-level cache holds
GPU_CHUNK = 1 << 28
MIN_CHUNK_TOKENS = 512  # with fewer, reading the output matrix outweighs multiplying by it


def chunked_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, chunk_tokens: int | None = None
) -> tuple[Tensor, Tensor]:
    """The summed loss in nats, and each token's own (which carries no gradient).

    hidden: [tokens, width]; weight: [vocabulary, width]; targets: [tokens], negative to ignore
    """
    device = hidden.device.type
    if chunk_tokens is None:
        logits = CPU_CHUNK if device == "cpu" else GPU_CHUNK
        chunk_tokens = max(MIN_CHUNK_TOKENS, logits // len(weight))
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    learn = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    with torch.autocast(device, enabled=False):
        total, each = _apply(hidden, weight, targets, chunk_tokens, dtype, learn)
    return total, each


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        chunk_tokens: int,
        dtype: torch.dtype,
        learn: bool,
    ) -> tuple[Tensor, Tensor]:
        exact = torch.promote_types(dtype, torch.float32)
        losses = hidden.new_empty(len(hidden), dtype=exact)
        if learn:
            dhidden, dweight = torch.empty_like(hidden), torch.empty_like(weight, dtype=exact)
        counted, picks = (targets >= 0)[:, None], targets.clamp(min=0)[:, None]
        weight = weight.to(dtype)
        # One buffer serves every chunk: fresh memory costs a CPU as much as the softmax does.
        buffer = weight.new_empty(min(chunk_tokens, len(hidden)), len(weight))
        for start in range(0, len(hidden), chunk_tokens):
            at = slice(start, start + chunk_tokens)
            states = hidden[at].to(dtype)
            logits = torch.mm(states, weight.T, out=buffer[: len(states)])
            if dtype == exact and logits.is_cpu:
                log_probs = torch.log_softmax(logits, dim=-1, out=logits)
            else:
                log_probs = torch.log_softmax(logits, dim=-1, dtype=exact)
            picked = log_probs.gather(1, picks[at])
            losses[at] = torch.where(counted[at], -picked, 0)[:, 0]
            if learn:
                dlogits = log_probs.exp_().scatter_(1, picks[at], picked.expm1()).to(dtype)
                dhidden[at] = (dlogits @ weight) * counted[at]
                if dtype == exact:
                    dweight.addmm_(dlogits.T, states * counted[at], beta=int(start > 0))
                else:
                    part = dlogits.T @ (states * counted[at])
                    dweight = dweight.add_(part) if start else dweight.copy_(part)
        if learn:
            ctx.save_for_backward(dhidden, dweight)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dweight = ctx.saved_tensors
        return dhidden.mul_(grad), dweight.mul_(grad), None, None, None, None


_apply: Callable[..., tuple[Tensor, Tensor]] = _ChunkedLoss.apply
