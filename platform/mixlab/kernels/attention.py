"""The one attention primitive that every layout goes through."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mixlab.kernels.choice import BACKENDS, Heads, choose_backend
from mixlab.kernels.spans import Spans

# On shorter rows the CPU operator computes most of the masked half, which tiles skip.
CPU_CAUSAL_FROM = 8192


def span_attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, kernel: str = "auto"
) -> Tensor:
    """Softmax attention in which each query sees only its ranges of keys.

    q: [batch, heads, queries, dim]
    k, v: [batch, kv_heads, keys, dim], where kv_heads divides heads
    kernel: `auto`, or `triton`, `flex` or `tiled` to force one
    Returns [batch, heads, queries, dim]. A query that sees no key gives zeros.
    """
    _check(q, k, v, spans)
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        if kernel == "auto" and _suits_sdpa(q, k) and spans.causal:
            return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        heads = Heads(q.device, q.dtype, q.shape[1], k.shape[1], q.shape[3])
        return BACKENDS[choose_backend(kernel, heads).name](q, k, v, spans)


def _suits_sdpa(q: Tensor, k: Tensor) -> bool:
    """Where SDPA has a flash kernel. Elsewhere it may build all the scores."""
    if q.shape[2] != k.shape[2]:
        return False
    if q.is_cuda:
        cuda = torch.backends.cuda
        return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, k, None, 0.0, True, True))
    return q.is_cpu and q.shape[2] >= CPU_CAUSAL_FROM


def _check(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> None:
    shapes = f"q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}"
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise ValueError(
            "q must be [batch, heads, queries, dim], and k and v [batch, kv_heads, keys, dim]. "
            f"Got {shapes}."
        )
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"The key heads must divide the query heads. Got {shapes}.")
    if not (q.dtype == k.dtype == v.dtype and q.device == k.device == v.device):
        raise ValueError("q, k and v must share one dtype and one device.")
    if spans.ranges.shape[:2] != q.shape[::2]:
        raise ValueError(
            f"The spans are for [batch, queries] = {list(spans.ranges.shape[:2])}. Got {shapes}."
        )
    if spans.keys_needed > k.shape[2]:
        raise ValueError(f"A range ends at key {spans.keys_needed}, but there are {k.shape[2]}.")
