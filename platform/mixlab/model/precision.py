"""The precision in which a model is scored."""

from typing import Literal

import torch

from mixlab.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def resolve_precision(asked: str, device: torch.device) -> Literal["fp32", "bf16"]:
    """`auto` is bf16 on a GPU that has it in hardware, and fp32 anywhere else."""
    if asked == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16" if fast else "fp32"
    if asked not in DTYPES:
        raise InputError(f"There is no precision '{asked}'. Use auto, fp32 or bf16.")
    return "bf16" if asked == "bf16" else "fp32"
