"""The output layer fused with cross-entropy, computed a chunk of tokens at a time.

The logits of a whole batch never exist: each chunk's gradients are taken while its logits are
still at hand, and only they are kept for the backward pass.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

CPU_CHUNK = 1 << 21  # logits per chunk: about what the last-level cache holds
GPU_CHUNK = 1 << 28
MIN_CHUNK_TOKENS = 512  # with fewer, reading the output matrix outweighs multiplying by it

SoftmaxResult = tuple[Tensor, Tensor, Tensor | None]
Softmax = Callable[[Tensor, Tensor, bool, float], SoftmaxResult]


def chunked_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, compile: bool = False, z_loss: float = 0
) -> tuple[Tensor, Tensor]:
    """Return the summed loss in nats, and each token's own, which carries no gradient.

    hidden: [tokens, width]; weight: [vocabulary, width]; targets: [tokens], negative to ignore
    compile: fuse the softmax with its gradient, so that a GPU never writes the logits in fp32
    z_loss: the weight of each token's squared log-sum-exp, which is added to the sum alone
    """
    device = hidden.device.type
    logits = CPU_CHUNK if device == "cpu" else GPU_CHUNK
    chunk_tokens = max(MIN_CHUNK_TOKENS, logits // len(weight))
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    learn = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    with torch.autocast(device, enabled=False):
        softmax = _fused_softmax if compile else _softmax
        return _apply(hidden, weight, targets, chunk_tokens, dtype, learn, softmax, z_loss)


def _softmax(logits: Tensor, picks: Tensor, learn: bool, z: float) -> SoftmaxResult:
    """Return the log-probabilities of `picks` [tokens, 1], the log-sum-exps, and the gradient.

    The logits may be overwritten.
    """
    exact = torch.promote_types(logits.dtype, torch.float32)
    own = logits.gather(1, picks)
    if logits.dtype == exact and logits.is_cpu:
        log_probs = torch.log_softmax(logits, dim=-1, out=logits)
    else:
        log_probs = torch.log_softmax(logits, dim=-1, dtype=exact)
    picked = log_probs.gather(1, picks)
    lse = own - picked
    if not learn:
        return picked, lse, None
    grad, at_target = log_probs.exp_(), picked.expm1()
    if z:
        grad, at_target = grad.mul_(1 + 2 * z * lse), at_target + 2 * z * lse * picked.exp()
    return picked, lse, grad.scatter_(1, picks, at_target).to(logits.dtype)


def _fusible_softmax(logits: Tensor, picks: Tensor, learn: bool, z: float) -> SoftmaxResult:
    """Compute `_softmax` in a form that compiles without storing the log-probabilities."""
    exact = torch.promote_types(logits.dtype, torch.float32)
    lse = logits.to(exact).logsumexp(dim=-1, keepdim=True)
    picked = logits.gather(1, picks) - lse
    if not learn:
        return picked, lse, None
    is_target = torch.arange(logits.shape[1], device=logits.device) == picks
    grad = torch.where(is_target, picked.expm1(), probs := (logits - lse).exp())
    return picked, lse, (grad + 2 * z * lse * probs if z else grad).to(logits.dtype)


@cache
def _compiled() -> Softmax:
    return torch.compile(_fusible_softmax, dynamic=False)


def _fused_softmax(logits: Tensor, picks: Tensor, learn: bool, z: float) -> SoftmaxResult:
    logits, picks = logits.detach(), picks.detach()  # or the compiler guards on what they view
    for x in (logits, picks):  # so that a shorter last chunk compiles nothing
        torch._dynamo.maybe_mark_dynamic(x, 0)
    return _compiled()(logits, picks, learn, z)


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
        softmax: Softmax,
        z: float,
    ) -> tuple[Tensor, Tensor]:
        exact = torch.promote_types(dtype, torch.float32)
        losses = hidden.new_empty(len(hidden), dtype=exact)
        penalty = losses.new_zeros(())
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
            picked, lse, dlogits = softmax(logits, picks[at], learn, z)
            losses[at] = torch.where(counted[at], -picked, 0)[:, 0]
            if z:
                penalty += z * torch.where(counted[at], lse, 0).square().sum()
            if dlogits is not None:
                dhidden[at] = (dlogits @ weight) * counted[at]
                if dtype == exact:
                    dweight.addmm_(dlogits.T, states * counted[at], beta=int(start > 0))
                else:
                    part = dlogits.T @ (states * counted[at])
                    dweight = dweight.add_(part) if start else dweight.copy_(part)
        if learn:
            ctx.save_for_backward(dhidden, dweight)
        ctx.mark_non_differentiable(losses)
        return losses.sum() + penalty, losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dweight = ctx.saved_tensors
        return dhidden.mul_(grad), dweight.mul_(grad), None, None, None, None, None, None


_apply: Callable[..., tuple[Tensor, Tensor]] = _ChunkedLoss.apply
