"""The shape and place of attention's heads."""

from typing import NamedTuple

import torch
from torch import Tensor


class Heads(NamedTuple):
    """All that the choice of a backend depends on."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int

    @classmethod
    def of(cls, q: Tensor, k: Tensor) -> "Heads":
        return cls(q.device, q.dtype, q.shape[1], k.shape[1], q.shape[3])

    def with_device_index(self) -> "Heads":
        """Names a GPU as its tensors do, so that `cuda` and `cuda:0` find the same choice."""
        if self.device.type != "cuda" or self.device.index is not None:
            return self
        index = torch.cuda.current_device() if torch.cuda.is_available() else 0
        return self._replace(device=torch.device("cuda", index))
