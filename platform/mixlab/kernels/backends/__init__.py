"""The attention backends by name, their interface, and the dtypes and head sizes each supports."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from mixlab.kernels.passes import Gradients, Heads
from mixlab.kernels.spans import Spans

Backend = Callable[[Tensor, Tensor, Tensor, Spans], Tensor]

MODULES = {"triton": "triton_launch", "flash": "flash", "flex": "flex", "tiled": "tiled"}
HALF = (torch.bfloat16, torch.float16)
TRITON_DTYPES = (*HALF, torch.float32)
TRITON_MAX_DIM = 128
FLASH_MAX_DIM = 256


class BackendModule(Protocol):
    """A backend's two passes are plain functions, so that a custom operator can call them."""

    def prepare(self, spans: Spans, heads: Heads, keys: int) -> object:
        """Build the tables that both passes read, and keep them with the spans."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> tuple[Tensor, Tensor]:
        """Return the output, and the backend's own log-sum-exp [batch, heads, queries]."""

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spans: Spans
    ) -> Gradients:
        """Return the gradients of q, k and v."""


def load_backend(name: str) -> BackendModule:
    """Import a backend on its first use, since Triton may be missing and is slow to load."""
    return cast(BackendModule, import_module(f"mixlab.kernels.backends.{MODULES[name]}"))


class _Attention(torch.autograd.Function):
    """Joins the two passes of the named backend for autograd."""

    @staticmethod
    def forward(ctx: Any, name: str, q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
        out, lse = load_backend(name).forward(q, k, v, spans)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.backend, ctx.spans = name, spans
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        return None, *load_backend(ctx.backend).backward(grad, q, k, v, out, lse, ctx.spans), None


BACKENDS: dict[str, Backend] = {name: partial(_Attention.apply, name) for name in MODULES}


def unsupported_reason(name: str, heads: Heads) -> str | None:
    """Return why the backend does not support such heads, or None if it does."""
    given = f"not {heads.dtype} and {heads.dim}"
    if name == "triton" and (heads.dtype not in TRITON_DTYPES or heads.dim > TRITON_MAX_DIM):
        return (
            "The Triton kernel takes bf16, fp16 or fp32 and heads of up to "
            f"{TRITON_MAX_DIM}, {given}."
        )
    if name == "flex" and heads.device.type == "cpu":
        return "FlexAttention has no backward pass on a CPU."
    if name == "flash":
        if heads.dtype not in HALF or heads.dim % 8 or heads.dim > FLASH_MAX_DIM:
            return (
                "The flash kernel takes bf16 or fp16 and heads of a multiple of 8 up to "
                f"{FLASH_MAX_DIM}, {given}."
            )
        is_gpu = heads.device.type == "cuda" and torch.cuda.is_available()
        if not is_gpu or torch.cuda.get_device_capability(heads.device) < (8, 0):
            return "The flash kernel needs a GPU of compute capability 8.0 or later."
    return None
