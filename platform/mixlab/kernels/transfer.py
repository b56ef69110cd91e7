"""Copy arrays to a GPU through pinned memory, so that the host does not wait."""

from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return the array as a host tensor that is ready for `.to(device, non_blocking=True)`.

    For a GPU the tensor is a page-locked copy. Otherwise it shares the array's memory.
    """
    tensor = torch.from_numpy(array)
    if device.type != "cuda" or not torch.cuda.is_available():
        return tensor
    # A new thread starts on GPU 0, where pinning would open a context for every rank of the node.
    with torch.cuda.device(device):
        return tensor.contiguous().pin_memory()


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for it or for the work queued before it."""
    return to_pinned(array, device).to(device, non_blocking=True)


class DeviceTables:
    """Arrays that any thread may pin, and that go to the device once, when they are first used."""

    def __init__(self, arrays: Iterable[NDArray[Any]], device: torch.device) -> None:
        self._host, self._device = [to_pinned(array, device) for array in arrays], device
        self._copies: list[Tensor] | None = None

    def on_device(self) -> list[Tensor]:
        if self._copies is None:
            with torch.inference_mode(False):
                self._copies = [x.to(self._device, non_blocking=True) for x in self._host]
        return self._copies
