"""What PyTorch's variable-length flash operator computes and demands, in dense CPU operators."""

import torch

from mixlab.kernels.backends.tiled import PORTABLE


def _mask(q, k, starts_q, starts_k, longest_q, longest_k, causal, left, right):
    assert starts_q.dtype == torch.int32
    assert torch.equal(starts_q, starts_k)
    lengths = starts_q.diff()
    assert (starts_q[0], starts_q[-1], starts_k[-1]) == (0, len(q), len(k))
    assert longest_q == longest_k == lengths.max()
    segment = torch.repeat_interleave(lengths)
    behind = torch.arange(len(q))[:, None] - torch.arange(len(k))
    sees = segment[:, None] == segment
    if causal or right >= 0:
        sees &= -behind <= (0 if causal else right)
    if left >= 0:
        sees &= behind <= left
    return torch.where(sees, 0, -torch.inf)


def _batch(*tensors):
    assert all(x.stride(-1) == 1 for x in tensors)
    return [x.transpose(0, 1)[None] for x in tensors]


def forward(q, k, v, *rest, window_size_left=-1, window_size_right=-1):
    *lengths, dropout, causal, debug = rest
    assert (dropout, debug) == (0, False)
    mask = _mask(q, k, *lengths, causal, window_size_left, window_size_right)
    out, lse = PORTABLE.forward(*_batch(q, k, v), mask=mask)
    return torch.empty_like(q).copy_(out[0].transpose(0, 1)), lse[0], *torch.empty(3, 0)


def backward(grad, q, k, v, out, lse, *rest, window_size_left=-1, window_size_right=-1):
    *lengths, dropout, causal, _, _ = rest
    assert not dropout
    assert lse.is_contiguous()
    mask = _mask(q, k, *lengths, causal, window_size_left, window_size_right)
    gradients = PORTABLE.backward(*_batch(grad, q, k, v, out), lse[None], mask=mask)
    return tuple(x[0].transpose(0, 1).to(q.dtype) for x in gradients)
