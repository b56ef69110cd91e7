"""Copies the host's bookkeeping to the model's device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from mixlab.kernels.transfer import to_pinned


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """The host does not wait for the copy, nor for the work that is queued before it."""
    return to_pinned(array, device).to(device, non_blocking=True)
