"""Simulated quantization of a model's weights and activations, for scoring.

Values are rounded to an integer grid and then multiplied in the model's own precision. That gives a
quantized model's scores, but says nothing about its speed or memory.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import model_validator

from mixlab.errors import hint
from mixlab.settings import Count, Settings

if TYPE_CHECKING:
    from torch import Tensor

    from mixlab.model.decoder import Decoder

_NAMED: dict[str, dict[str, int]] = {
    "w8": {"weights": 8},
    "w4": {"weights": 4, "group": 64},
    "w8a8": {"weights": 8, "activations": 8},
}


def fake_quantize(x: "Tensor", bits: int, group: int | None = None) -> "Tensor":
    """Round to the nearest point of a symmetric grid, scaled per group along the last axis."""
    import torch

    from mixlab.kernels.pointwise import widen

    parts = []
    for part in widen(x).split(group or x.shape[-1], dim=-1):
        step = part.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
        parts.append((part / step).round() * step)
    return torch.cat(parts, dim=-1).to(x.dtype)


class Quantization(Settings):
    """The matrices of the decoder's blocks are rounded to the nearest point of a symmetric grid.
    Embeddings, the output layer and norms stay as they are, and the arithmetic is simulated. `w8`,
    `w4` (in groups of 64) and `w8a8` name the usual three settings."""

    weights: Literal[8, 4] = 8
    """The number of bits for a weight."""
    group: Count | None = None
    """The number of weights that share a scale. By default each output channel has one scale."""
    activations: Literal[8] | None = None
    """The number of bits for those matrices' inputs, which get one scale for each token."""

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() not in _NAMED:
            raise ValueError(f"there is no quantization '{value}'. {hint(value, _NAMED)}")
        return _NAMED[value.lower()] if isinstance(value, str) else value

    @property
    def note(self) -> str:
        also = f" and activations to {self.activations}" if self.activations else ""
        return f"Weights were rounded to {self.weights} bits{also}, with simulated arithmetic."

    def apply(self, model: "Decoder") -> None:
        """Quantize the model in place. Its original weights are lost."""
        for matrix in model.matrices().values():
            matrix.weight.detach().copy_(
                fake_quantize(matrix.weight.detach(), self.weights, self.group)
            )
            if bits := self.activations:
                matrix.register_forward_pre_hook(lambda _, given: fake_quantize(given[0], bits))


def quantize(
    model: "Decoder", how: Quantization | None, passages: Iterable[Sequence[int]]
) -> dict[str, Any]:
    """Quantize the model, and return facts to store, including the original model's outliers."""
    if how is None:
        return {}
    from mixlab.evals.probes import outlier_statistics

    found = outlier_statistics(model, passages)
    how.apply(model)
    return {"arithmetic": "simulated", "outliers": found}
