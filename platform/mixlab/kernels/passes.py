"""What the attention backends' passes share: the heads' shape, memory order and autograd state."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

Gradients = tuple[Tensor, Tensor, Tensor]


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


@cache
def _default_excluded_keys() -> torch._C.DispatchKeySet:
    with ThreadPoolExecutor(1) as new_thread:
        return new_thread.submit(torch._C._dispatch_tls_local_exclude_set).result()


@contextmanager
def plain_autograd() -> Iterator[None]:
    """Turn autograd on, and autocast and activation checkpointing off, whatever the caller set.

    A custom operator runs with the dispatcher's upper layers, autograd among them, turned off.
    They are put back as a new thread has them, which also turns autocast off.
    """
    included = torch._C._dispatch_tls_local_include_set()
    with (
        torch._C._ForceDispatchKeyGuard(included, _default_excluded_keys()),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
    ):
        yield


def empty_token_major(like: Tensor) -> Tensor:
    """Allocate [batch, heads, length, dim] in the memory order [batch, length, heads, dim]."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


def to_token_major(x: Tensor) -> Tensor:
    """Return x in the memory order of `empty_token_major`, copying it only if need be."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)
