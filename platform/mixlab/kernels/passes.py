"""The interface of an attention backend, and the autograd function that joins its two passes."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mixlab.kernels.spans import Spans

MODULES = {"triton": "triton_launch", "flash": "flash", "flex": "flex", "tiled": "tiled"}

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


def load_backend(backend: str) -> BackendModule:
    """Import a backend on its first use, since Triton may be missing and is slow to load."""
    module: Any = import_module(f"mixlab.kernels.backends.{MODULES[backend]}")
    passes: BackendModule = module
    return passes


def attend(
    forward: Callable[..., tuple[Tensor, Tensor]],
    backward: Callable[..., Gradients],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Spans,
) -> Tensor:
    """Return the output of `forward`, which autograd differentiates with `backward`."""
    apply: Callable[..., Tensor] = _Attention.apply
    return apply(q, k, v, spans, forward, backward)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spans: Spans,
        forward: Callable[..., tuple[Tensor, Tensor]],
        backward: Callable[..., Gradients],
    ) -> Tensor:
        out, lse = forward(q, k, v, spans)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.spans, ctx.backward_pass = spans, backward
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.backward_pass(grad, *ctx.saved_tensors, ctx.spans), None, None, None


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
