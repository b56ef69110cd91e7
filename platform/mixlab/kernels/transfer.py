"""Host memory from which a GPU can copy without making the host wait."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    """The array as a host tensor that is ready for `.to(device, non_blocking=True)`.

    For a GPU the tensor is a page-locked copy. Otherwise it shares the array's memory.
    """
    tensor = torch.from_numpy(array)
    if device.type != "cuda" or not torch.cuda.is_available():
        return tensor
    # A new thread starts on GPU 0, where pinning would open a context for every rank of the node.
    with torch.cuda.device(device):
        return tensor.contiguous().pin_memory()
