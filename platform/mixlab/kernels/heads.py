"""The shape, dtype and device of the attention heads."""

from typing import NamedTuple

import torch
from torch import Tensor


class Heads(NamedTuple):
    """Everything on which the choice of an attention backend depends."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int

    @classmethod
    def of(cls, q: Tensor, k: Tensor) -> "Heads":
        return cls(q.device, q.dtype, q.shape[1], k.shape[1], q.shape[3])

    def with_device_index(self) -> "Heads":
        """Give a GPU its index, so that `cuda` and `cuda:0` find the same choice of backend."""
        if self.device.type != "cuda" or self.device.index is not None:
            return self
        index = torch.cuda.current_device() if torch.cuda.is_available() else 0
        return self._replace(device=torch.device("cuda", index))
