"""Scoring with weights, and perhaps activations, rounded to fewer bits.

The arithmetic is simulated: numbers are rounded to their grid and then multiplied in the model's
precision. That gives a quantized model's scores, and says nothing of its speed or memory.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from pydantic import model_validator

from mixlab.errors import hint
from mixlab.settings import Count, Settings

if TYPE_CHECKING:
    from torch import Tensor

    from mixlab.model.decoder import Decoder

PASSAGES = 16
OUTLIER = 6.0
"""The size from which Dettmers et al. (arXiv 2208.07339) count an activation as an outlier."""
_NAMED: dict[str, dict[str, int]] = {
    "w8": {"weights": 8},
    "w4": {"weights": 4, "group": 64},
    "w8a8": {"weights": 8, "activations": 8},
}


def fake_quantize(x: "Tensor", bits: int, group: int | None = None) -> "Tensor":
    """To the nearest of a symmetric grid, with a scale for each group along the last axis."""
    import torch

    from mixlab.kernels.pointwise import widen

    parts = []
    for part in widen(x).split(group or x.shape[-1], dim=-1):
        step = part.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
        parts.append((part / step).round() * step)
    return torch.cat(parts, dim=-1).to(x.dtype)


class Quantization(Settings):
    """Rounds the blocks' matrices to the nearest of a symmetric grid. Embeddings, the output layer
    and norms stay as they are, and the arithmetic is simulated. `w8`, `w4` (in groups of 64)
    and `w8a8` stand for the usual three."""

    weights: Literal[8, 4] = 8
    """Bits of a weight."""
    group: Count | None = None
    """Weights that share a scale. By default all those of one output."""
    activations: Literal[8] | None = None
    """Bits of those matrices' inputs, with a scale for each token."""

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
        """For good: the model's own weights are lost."""
        for matrix in model.matrices().values():
            matrix.weight.detach().copy_(
                fake_quantize(matrix.weight.detach(), self.weights, self.group)
            )
            if bits := self.activations:
                matrix.register_forward_pre_hook(lambda _, given: fake_quantize(given[0], bits))


def outlier_statistics(model: "Decoder", passages: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
    """Of each matrix's weights and of its inputs, on these tokens."""
    import numpy as np
    import torch

    matrices = model.matrices()
    peaks: dict[object, torch.Tensor] = {}
    sums: dict[object, torch.Tensor] = {}

    def watch(matrix: torch.nn.Module, given: tuple[torch.Tensor]) -> None:
        if not len(x := given[0].flatten(0, -2).double()):  # an expert that no token chose
            return
        peak = x.abs().amax(0)
        peaks[matrix] = peak.maximum(peaks.get(matrix, peak))
        sums[matrix] = sums.get(matrix, 0) + torch.stack([x.pow(n).sum() for n in range(5)])

    hooks = [matrix.register_forward_pre_hook(watch) for matrix in matrices.values()]
    with torch.no_grad():
        for ids in passages:
            model.hidden_states(model.prepare(np.array([ids]), np.arange(len(ids))[None]))
    for hook in hooks:
        hook.remove()
    found = []
    for name, matrix in ((name, matrix) for name, matrix in matrices.items() if matrix in sums):
        weight, peak = matrix.weight.detach().float(), peaks[matrix]
        weight_peak = weight.abs().max() / weight.square().mean().sqrt().clamp(min=1e-30)
        extremes = torch.stack([weight_peak.double(), peak.max(), (peak >= OUTLIER).double().sum()])
        figures = torch.cat([extremes, sums[matrix][1:] / sums[matrix][0]]).tolist()
        weight_peak, input_max, channels, mean, m2, m3, m4 = figures
        fourth = m4 - 4 * mean * m3 + 6 * mean**2 * m2 - 3 * mean**4
        found.append(
            {
                "matrix": name,
                "weight_peak": weight_peak,
                "input_max": input_max,
                "input_rms": float(np.sqrt(m2)),
                "input_kurtosis": float(fourth / max(1e-60, (m2 - mean**2) ** 2)),
                "outlier_channels": int(channels),
            }
        )
    return found


def quantize(
    model: "Decoder", how: Quantization | None, passages: Iterable[Sequence[int]]
) -> dict[str, Any]:
    """Returns the facts to keep, among them the outliers of the model as it was."""
    if how is None:
        return {}
    found = outlier_statistics(
        model, [ids[: model.architecture.context] for ids in islice(passages, PASSAGES)]
    )
    how.apply(model)
    return {"arithmetic": "simulated", "outliers": found}
