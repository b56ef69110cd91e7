"""A Llama-style decoder whose attention pattern is given by its layout."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mixlab.kernels.transfer import to_device
from mixlab.model.architecture import Architecture
from mixlab.model.block import Block, RMSNorm, RotaryEmbedding
from mixlab.model.experts import router_loss
from mixlab.model.initialization import initial_weight
from mixlab.model.inputs import ModelInputs
from mixlab.model.layouts.layout import Ints, pattern_index
from mixlab.model.linear import AdapterLinear
from mixlab.model.output_head import OutputHead

Loss = Callable[[Tensor, OutputHead], tuple[Tensor, Tensor]]
"""Takes the final hidden states, and returns the summed loss and each token's own."""


class Decoder(nn.Module):
    """Use `Decoder.new` for fresh weights, or `load_decoder` for stored ones."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = shape = architecture
        self.kernel = "auto"
        self.recompute = False
        """Whether activation checkpointing recomputes each block in the backward pass."""
        self.compile_loss = False
        self.z_loss = 0.0
        self.residual: torch.dtype | None = None
        """The dtype of the residual stream, if it is not that of the embeddings."""
        self.embedding = nn.Parameter(torch.empty(shape.vocab_size, shape.width))
        # Gists and sinks have a table of their own, which keeps them out of the softmax.
        added = torch.empty(shape.attention.embeddings, shape.width)
        self.added = nn.Parameter(added) if len(added) else None
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.norm_eps)
        self.head = None if shape.tie_embeddings else nn.Parameter(torch.empty_like(self.embedding))
        for name, weight in self.named_parameters():
            weight.requires_grad_(shape.adapter is None or ".adapter." in name)

    @classmethod
    def on_meta(cls, architecture: Architecture) -> "Decoder":
        """Build the model on the meta device, where its weights have shapes but no memory."""
        with torch.device("meta"):
            return cls(architecture)

    @classmethod
    def new(cls, architecture: Architecture, seed: int, device: torch.device) -> "Decoder":
        model = cls.on_meta(architecture).to_empty(device=device)
        for name, parameter in model.named_parameters():
            parameter.detach().copy_(initial_weight(architecture, name, parameter.shape, seed))
        return model

    def matrices(self) -> dict[str, AdapterLinear]:
        """Return the blocks' linear layers by name."""
        return {
            name: part for name, part in self.named_modules() if isinstance(part, AdapterLinear)
        }

    @property
    def output_weight(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def prepare(self, tokens: Ints, offsets: Ints) -> ModelInputs:
        """Apply the layout to the packer's tokens and offsets, each [batch, raw tokens]."""
        arranged = self.architecture.attention.arrange(offsets)
        inputs = ModelInputs.of(tokens, arranged, device := self.embedding.device)
        return inputs.with_documents(offsets, device) if self.architecture.convolution else inputs

    def hidden_states(self, inputs: ModelInputs, routed: list[Tensor] | None = None) -> Tensor:
        """Return the raw tokens' final hidden states, as [batch, raw tokens, width].

        Each router's logits for those tokens are appended to `routed`.
        """
        shape, inputs = self.architecture, inputs.to(self.embedding.device)
        rotation, shard = RotaryEmbedding.of(inputs.positions, shape), inputs.shard
        x, added = functional.embedding(inputs.tokens, self.embedding), inputs.added.shape[-1]
        if self.added is not None:
            first = functional.embedding(inputs.added, self.added)
            x = torch.cat([first.expand(len(x), -1, -1), x], dim=1)
        x = x.to(self.residual or x.dtype)
        for layer, block in enumerate(self.blocks):
            pattern = pattern_index(layer, shape.layers, len(inputs.patterns))
            spans, rope = inputs.patterns[pattern]
            kept = inputs.dropout and inputs.dropout.masks(layer, x, added, shape, shard)
            exchange = shard and shard.exchanges[pattern]
            given = (x, spans, rotation if rope else None, self.kernel, kept, exchange)
            run = partial(checkpoint, block, use_reentrant=False) if self.recompute else block
            x, logits = run(*given, inputs.follows)
            if routed is not None:
                routed += (each[:, added:] for each in logits)
        states: Tensor = self.norm(x[:, added:])
        return states

    def forward(
        self, inputs: ModelInputs, targets: Ints | Tensor, loss: Loss | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the summed loss in nats, and each token's own. By default it is cross-entropy.

        targets: [batch, raw tokens], with -1 where a token has no target. The loss is computed
        here because FSDP gathers the output layer only for this call. The routers' losses are
        added to the sum alone.
        """
        routed: list[Tensor] = []
        hidden = self.hidden_states(inputs, routed)
        ids = targets if isinstance(targets, Tensor) else to_device(targets, hidden.device)
        head = OutputHead(self.output_weight, self.compile_loss, self.z_loss)
        total, each = loss(hidden, head) if loss else head.cross_entropy(hidden, ids)
        if experts := self.architecture.experts:
            total = total + router_loss(torch.stack(routed), ids >= 0, experts, inputs.shard)
        return total, each

    def logits(self, tokens: Tensor, offsets: Ints | None = None) -> Tensor:
        """Return [batch, raw tokens, vocabulary]. Without `offsets`, each row is one document."""
        if offsets is None:
            offsets = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
        hidden = self.hidden_states(self.prepare(tokens.cpu().numpy(), offsets))
        return hidden @ self.output_weight.T
