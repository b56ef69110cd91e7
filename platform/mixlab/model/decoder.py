"""A Llama-style decoder whose attention is whatever its layout says."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mixlab.kernels import Spans, span_attention
from mixlab.kernels.loss import chunked_loss
from mixlab.model.architecture import Architecture
from mixlab.model.layouts.layout import Ints

ROPE_BASE = 10_000.0
NORM_EPS = 1e-5
INIT_STD = 0.02


class Rotation(NamedTuple):
    """RoPE's cosines and sines, each [batch, length, 1, head_dim / 2]."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, head_dim: int, base: float) -> "Rotation":
        # Angles are taken in float64: in fewer bits, far positions merge with their neighbours.
        steps = torch.arange(0, head_dim, 2, dtype=torch.float64, device=positions.device)
        angles = positions[..., None, None] * base ** (-steps / head_dim)
        return cls(angles.cos().float(), angles.sin().float())

    def turn(self, x: Tensor) -> Tensor:
        """x: [batch, length, heads, head_dim]. Entry i pairs with entry i + head_dim / 2."""
        a, b = x.chunk(2, dim=-1)
        turned = [a * self.cos - b * self.sin, a * self.sin + b * self.cos]
        return torch.cat(turned, dim=-1).to(x.dtype)


class Inputs(NamedTuple):
    """A batch after its layout, on the model's device."""

    tokens: Tensor
    added: Tensor
    rotation: Rotation
    patterns: list[tuple[Spans, bool]]


class Block(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.attention_norm = nn.RMSNorm(shape.width, NORM_EPS)
        self.query = nn.Linear(shape.width, shape.heads * shape.head_dim, bias=False)
        self.key = nn.Linear(shape.width, shape.kv_heads * shape.head_dim, bias=False)
        self.value = nn.Linear(shape.width, shape.kv_heads * shape.head_dim, bias=False)
        self.out = nn.Linear(shape.heads * shape.head_dim, shape.width, bias=False)
        self.ffn_norm = nn.RMSNorm(shape.width, NORM_EPS)
        self.gate = nn.Linear(shape.width, shape.ffn, bias=False)
        self.up = nn.Linear(shape.width, shape.ffn, bias=False)
        self.down = nn.Linear(shape.ffn, shape.width, bias=False)

    def forward(self, x: Tensor, spans: Spans, rotation: Rotation | None) -> Tensor:
        """x: [batch, length, width]"""
        h = self.attention_norm(x)
        q, k, v = (
            project(h).unflatten(-1, (-1, self.head_dim))
            for project in (self.query, self.key, self.value)
        )
        if rotation is not None:
            q, k = rotation.turn(q), rotation.turn(k)
        attended = span_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), spans)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        h = self.ffn_norm(x)
        update: Tensor = self.down(functional.silu(self.gate(h)) * self.up(h))
        return x.add(update)


class Decoder(nn.Module):
    """Use `Decoder.new` for fresh weights, or `load_decoder` for stored ones."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = shape = architecture
        self.embedding = nn.Parameter(torch.empty(shape.vocab_size, shape.width))
        # Gists and sinks have a table of their own, which keeps them out of the softmax.
        added = torch.empty(shape.attention.embeddings, shape.width)
        self.added = nn.Parameter(added) if len(added) else None
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, NORM_EPS)
        self.head = None if shape.tie_embeddings else nn.Parameter(torch.empty_like(self.embedding))

    @classmethod
    def new(cls, architecture: Architecture, seed: int, device: torch.device) -> "Decoder":
        with torch.device("meta"):
            model = cls(architecture)
        model.to_empty(device=device)
        for name, parameter in model.named_parameters():
            parameter.detach().copy_(model.initial_weight(name, parameter.shape, seed))
        return model

    def initial_weight(self, name: str, shape: torch.Size, seed: int) -> Tensor:
        """Drawn per (seed, name), so that arms start alike in every parameter that they share."""
        if len(shape) == 1:
            return torch.ones(shape)
        digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        joins_residual = name.endswith((".out.weight", ".down.weight"))
        std = INIT_STD / (2 * len(self.blocks)) ** 0.5 if joins_residual else INIT_STD
        return torch.empty(shape).normal_(std=std, generator=generator)

    @property
    def output_weight(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def prepare(self, tokens: Ints, offsets: Ints) -> Inputs:
        """tokens, offsets: [batch, raw tokens], as the packer gives them."""
        device = self.embedding.device
        arranged = self.architecture.attention.arrange(offsets)
        positions = torch.as_tensor(arranged.positions, device=device)
        return Inputs(
            torch.as_tensor(tokens, device=device),
            torch.as_tensor(arranged.added, device=device),
            Rotation.at(positions, self.architecture.head_dim, ROPE_BASE),
            [(Spans(pattern.ranges), pattern.rope) for pattern in arranged.patterns],
        )

    def states(self, inputs: Inputs) -> Tensor:
        """The raw tokens' final states: [batch, raw tokens, width]."""
        x = functional.embedding(inputs.tokens, self.embedding)
        if self.added is not None:
            added = functional.embedding(inputs.added, self.added)
            x = torch.cat([added.expand(len(x), -1, -1), x], dim=1)
        for layer, block in enumerate(self.blocks):
            spans, rope = inputs.patterns[layer % len(inputs.patterns)]
            x = block(x, spans, inputs.rotation if rope else None)
        states: Tensor = self.norm(x[:, len(inputs.added) :])
        return states

    def forward(self, inputs: Inputs, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss in nats, and each token's. targets: [batch, raw tokens], -1 to ignore."""
        states = self.states(inputs).flatten(0, 1)
        total, each = chunked_loss(states, self.output_weight, targets.flatten())
        return total, each.view_as(targets)

    def logits(self, tokens: Tensor, offsets: Ints | None = None) -> Tensor:
        """[batch, raw tokens, vocabulary]. Without `offsets`, each row is one document."""
        if offsets is None:
            offsets = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
        return self.states(self.prepare(tokens.cpu().numpy(), offsets)) @ self.output_weight.T
