"""A model's first weights, each drawn from the seed and the weight's name."""

import hashlib

import torch
from torch import Tensor

from mixlab.model.architecture import Architecture

GPT2_STD = 0.02
_ZERO = (".bias", ".adapter.b", ".adapter.shift", "_conv")
_RESIDUAL = (".out.weight", ".down.weight")


def initial_weight(model: Architecture, name: str, shape: torch.Size, seed: int) -> Tensor:
    """Draw a weight from (seed, name), so that arms start alike in each one that they share."""
    if name.endswith(_ZERO):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.ones(shape)
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
    return torch.empty(shape).normal_(std=_std(model, name, shape[1]), generator=generator)


def _std(model: Architecture, name: str, inputs: int) -> float:
    if name.endswith(".adapter.a"):
        return float((3 * inputs) ** -0.5)  # as PEFT's has
    if model.init == "gpt2" or name.endswith("router"):
        return GPT2_STD / (2 * model.layers) ** 0.5 if name.endswith(_RESIDUAL) else GPT2_STD
    if name in ("embedding", "added"):  # A tied table is also the output layer, so it stays small.
        return GPT2_STD if model.tie_embeddings else 1
    return 0.001 if name == "head" else 0 if name.endswith(_RESIDUAL) else inputs**-0.5
