"""The attention backends by name, and the dtypes and head sizes that each supports."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mixlab.kernels.passes import MODULES, Heads, attend, load_backend
from mixlab.kernels.spans import Spans

Backend = Callable[[Tensor, Tensor, Tensor, Spans], Tensor]

HALF = (torch.bfloat16, torch.float16)
TRITON_DTYPES = (*HALF, torch.float32)
TRITON_MAX_DIM = 128
FLASH_MAX_DIM = 256


def _run(name: str, q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    passes = load_backend(name)
    return attend(passes.forward, passes.backward, q, k, v, spans)


BACKENDS: dict[str, Backend] = {name: partial(_run, name) for name in MODULES}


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
