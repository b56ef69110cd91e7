"""KV cache quantization: min-max rounding in groups of 64, with the codes packed into bytes.

Keys are grouped along the tokens of each channel, and values along the channels of each token.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 64


class QuantizedTensor(NamedTuple):
    """A quantized tensor whose first axis is the layer. Its groups lie along its last axis."""

    codes: Tensor
    steps: Tensor
    offsets: Tensor
    shape: torch.Size
    bits: int

    @classmethod
    def of(cls, x: Tensor, bits: int) -> "QuantizedTensor":
        if bits == 16:
            nothing = x.new_empty(0, dtype=torch.half)
            return cls(x.half(), nothing, nothing, x.shape, bits)
        x, size = x.float(), x.shape[-1]
        filled = torch.cat([x, x[..., -1:].expand(*x.shape[:-1], -size % GROUP)], dim=-1)
        groups = torch.unflatten(filled, -1, (-1, GROUP))
        offsets = _half(groups.amin(-1), -1)
        steps = _half((groups.amax(-1) - offsets) / (2**bits - 1), 1)
        scaled = (groups - offsets[..., None]) / steps[..., None].float().clamp(min=1e-30)
        codes = scaled.round().flatten(-2)[..., :size].flatten(1).to(torch.uint8)
        each = 8 // bits
        codes = torch.unflatten(functional.pad(codes, (0, -codes.shape[1] % each)), 1, (-1, each))
        packed = (codes << _shifts(bits, x.device)).sum(-1, dtype=torch.uint8)
        return cls(packed, steps, offsets, x.shape, bits)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.steps.nbytes + self.offsets.nbytes

    def dequantize(self, layer: int) -> Tensor:
        if self.bits == 16:
            return self.codes[layer].float()
        shape, shifts = self.shape[1:], _shifts(self.bits, self.codes.device)
        codes = (self.codes[layer, :, None] >> shifts) & (2**self.bits - 1)
        steps, offsets = (
            part[layer].float().repeat_interleave(GROUP, dim=-1)[..., : shape[-1]]
            for part in (self.steps, self.offsets)
        )
        return torch.addcmul(offsets, codes.flatten()[: shape.numel()].view(shape).float(), steps)


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)


def _half(x: Tensor, direction: int) -> Tensor:
    """Round to fp16, up (1) or down (-1), so that the grid still spans its group."""
    near = x.half()
    beyond = torch.nextafter(near, torch.full_like(near, direction * torch.inf))
    return torch.where((near - x) * direction < 0, beyond, near)


class QuantizedKV(NamedTuple):
    """The quantized keys and values of one sequence."""

    keys: QuantizedTensor
    values: QuantizedTensor

    @classmethod
    def of(cls, keys: Tensor, values: Tensor, bits: int) -> "QuantizedKV":
        """Quantize the keys and values, each [layers, kv_heads, entries, dim]."""
        return cls(QuantizedTensor.of(keys.mT, bits), QuantizedTensor.of(values, bits))

    @property
    def entries(self) -> int:
        return self.values.shape[2]

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def dequantize(self, layer: int) -> Tensor:
        """Return one layer's keys and values in fp32: [2, kv_heads, entries, dim]."""
        return torch.stack([self.keys.dequantize(layer).mT, self.values.dequantize(layer)])


def quantized_bytes(layers: int, kv_heads: int, entries: int, dim: int, bits: int) -> int:
    """Return the bytes that a `QuantizedKV` of this shape would take."""
    codes = 2 * -(-kv_heads * entries * dim * bits // 8)
    groups = kv_heads * (dim * -(-entries // GROUP) + entries * -(-dim // GROUP))
    return layers * (codes + 4 * groups * (bits < 16))
