"""One transformer block, with its RMSNorm and its rotary embedding."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mixlab.kernels import Spans, span_attention
from mixlab.kernels.convolution import short_conv
from mixlab.kernels.pointwise import rms_norm, rotate
from mixlab.model.architecture import TAPS, Architecture
from mixlab.model.context_parallel import KeyExchange
from mixlab.model.experts import Expert, moe_forward, router_logits
from mixlab.model.linear import AdapterLayer, AdapterLinear, add_ffn, feed_forward
from mixlab.model.rope import scale_frequencies

Convolve = Callable[[Tensor, Tensor], Tensor]
"""Applies a short convolution to [batch, length, width], given its weight."""


class RotaryEmbedding(NamedTuple):
    """RoPE's cosines and sines, each [batch, length, 1, head_dim / 2]."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def of(
        cls, positions: Tensor, shape: Architecture, gain: float | None = None
    ) -> "RotaryEmbedding":
        # Angles are taken in float64: in fewer bits, far positions merge with their neighbours.
        steps = torch.arange(0, shape.head_dim, 2, dtype=torch.float64, device="cpu")
        waves = shape.rope_base ** (-steps / shape.head_dim)
        if scaling := shape.rope_scaling:
            waves = torch.from_numpy(scale_frequencies(waves.numpy(), shape.rope_base, scaling))
        angles = positions[..., None, None] * waves.to(positions.device, non_blocking=True)
        gain = gain or (scaling.gain if scaling else 1)
        return cls(angles.cos().mul_(gain).float(), angles.sin().mul_(gain).float())

    def apply(self, x: Tensor) -> Tensor:
        """Rotate x [batch, length, heads, head_dim]. Entry i pairs with entry i + head_dim / 2."""
        return rotate(x, self.cos, self.sin)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.to(x.dtype), self.eps)


def _apply_conv(h: Tensor, weight: Tensor | None, convolve: Convolve | None) -> Tensor:
    if weight is None:
        return h
    assert convolve is not None
    return convolve(h, weight)


class Block(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.head_dim, self.activation = shape.head_dim, shape.activation
        self.attention_norm = RMSNorm(shape.width, shape.norm_eps)
        self.query = AdapterLinear(shape.width, shape.heads * shape.head_dim, shape.qkv_bias)
        self.key = AdapterLinear(shape.width, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.value = AdapterLinear(shape.width, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.query_norm = RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.key_norm = RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.out = AdapterLinear(shape.heads * shape.head_dim, shape.width, shape.out_bias)
        self.ffn_norm = RMSNorm(shape.width, shape.norm_eps)
        self.attention_conv, self.ffn_conv = (
            nn.Parameter(torch.empty(shape.width, TAPS)) if shape.convolution else None
            for _ in range(2)
        )
        self.routing = routing = shape.experts
        if routing is None:
            add_ffn(self, shape.width, shape.ffn, shape.activation)
        else:
            self.experts = nn.ModuleList(
                Expert(shape.width, shape.ffn, shape.activation) for _ in range(routing.count)
            )
            self.router = nn.Parameter(torch.empty(routing.count, shape.width))
            if routing.attention:
                self.attention_router = nn.Parameter(torch.empty(routing.count, shape.width))
        # Query heads go by key head first, so experts that share those take turns within each.
        self._runs = shape.kv_heads if routing and routing.attention == "shared" else 1
        for name, matrix in list(self.named_modules()):
            if (
                isinstance(matrix, AdapterLinear)
                and shape.adapter
                and shape.adapter.adapts(name.split(".")[-1])
            ):
                matrix.adapter = AdapterLayer(
                    shape.adapter, matrix.out_features, matrix.in_features
                )
        self._compute, self._halves = Block.compute, (Block.project, Block.mix)

    def forward(self, *given: Any) -> tuple[Tensor, list[Tensor]]:
        """Call `compute`, which may be compiled. FSDP's hooks run around this method."""
        return self._compute(self, *given)

    def compute(
        self,
        x: Tensor,
        spans: Spans,
        rotation: RotaryEmbedding | None,
        kernel: str,
        kept: Tensor | None,
        exchange: KeyExchange | None,
        follows: Tensor | None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Run the block on x [batch, length, width]. `kept` holds the dropout masks."""
        project, mix = self._halves
        convolve = None if follows is None else partial(short_conv, follows=follows)
        q, k, v = project(self, x, rotation, convolve)
        if exchange is not None:
            k, v = exchange(k, v)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        attended = span_attention(q, k, v, spans, kernel=kernel).transpose(1, 2)
        return mix(self, x, attended, convolve, kept)

    def project(
        self, x: Tensor, rotation: RotaryEmbedding | None, convolve: Convolve | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        h = _apply_conv(self.attention_norm(x), self.attention_conv, convolve)
        q, k, v = (
            matrix(h).unflatten(-1, (-1, self.head_dim))
            for matrix in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q.to(x.dtype)), self.key_norm(k.to(x.dtype))
        if rotation is not None:
            q, k = rotation.apply(q), rotation.apply(k)
        return q.to(v.dtype), k.to(v.dtype), v

    def mix(
        self,
        x: Tensor,
        attended: Tensor,
        convolve: Convolve | None = None,
        kept: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Add attention's output and the FFN's to x. Also return the routers' logits, if any."""
        routing, routed, attended = self.routing, [], attended.flatten(2)
        if routing and routing.attention:
            routed.append(router_logits(self.attention_norm(x), self.attention_router))
            by_expert = torch.unflatten(attended, -1, (self._runs, routing.count, -1))
            gates = routed[0].softmax(-1)[..., None, :, None]
            attended = (by_expert * gates).flatten(2).to(attended.dtype)
        change = self.out(attended)
        x = x + (change if kept is None else change * kept[0]).to(x.dtype)
        h = _apply_conv(self.ffn_norm(x), self.ffn_conv, convolve)
        if routing:
            routed.append(router_logits(h, self.router))
            change = moe_forward(h, routed[-1], self.experts, routing.top)
        else:
            change = feed_forward(h, self.activation, lambda x, name: getattr(self, name)(x))
        return x + (change if kept is None else change * kept[1]).to(x.dtype), routed

    def use_compiler(self, *, whole: bool) -> None:
        """Compile the block. All blocks share the compiled code.

        Sizes that vary by batch stay outside it: those of experts, and, unless `whole`, the keys'.
        """
        compiled = partial(torch.compile, dynamic=False)
        if whole and not self.routing:
            self._compute = compiled(Block.compute)
        else:
            self._halves = (
                compiled(Block.project),
                Block.mix if self.routing else compiled(Block.mix),
            )
