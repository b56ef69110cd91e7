"""Chooses a backend: the fastest of those that agree with the reference on this device."""

import time
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mixlab.errors import MixlabError
from mixlab.kernels.reference import reference_attention
from mixlab.kernels.spans import Spans

Backend = Callable[[Tensor, Tensor, Tensor, Spans], Tensor]

# Of the largest entry of the output or gradient.
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-10}
CHECKED_LENGTH = 613
TIMED_LENGTH = 4096


def _lazy(module: str, function: str) -> Backend:
    def backend(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
        out: Tensor = getattr(import_module(f"mixlab.kernels.{module}"), function)(q, k, v, spans)
        return out

    return backend


BACKENDS = {
    "triton": _lazy("triton_launch", "triton_attention"),
    "flex": _lazy("flex", "flex_attention"),
    "tiled": _lazy("tiled", "tiled_attention"),
}


class Heads(NamedTuple):
    """All that the choice depends on."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int


class Choice(NamedTuple):
    name: str
    failures: dict[str, str]
    seconds: dict[str, float]


@cache
def choose_backend(asked: str, heads: Heads) -> Choice:
    """`asked` is `auto` or a backend's name. A forced backend is checked too."""
    if asked not in ("auto", *BACKENDS):
        raise ValueError(f"There is no kernel '{asked}'. Use auto, {', '.join(BACKENDS)}.")
    if heads.device.type == "cpu" and asked in ("auto", "tiled"):
        return Choice("tiled", {}, {})
    return contest(BACKENDS if asked == "auto" else {asked: BACKENDS[asked]}, heads)


def contest(candidates: Mapping[str, Backend], heads: Heads) -> Choice:
    failures, seconds = {}, {}
    timed = len(candidates) > 1 or heads.device.type != "cpu"
    # The caller may be running without gradients, or inside activation checkpointing.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        torch.autocast(heads.device.type, enabled=False),
    ):
        for name, backend in candidates.items():
            try:
                # The long input goes first, as Triton tunes itself on what it first meets.
                taken = _time(backend, heads) if timed else 0.0
                _check(backend, heads)
                seconds[name] = taken
            except Exception as error:
                failures[name] = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    if not seconds:
        reasons = " ".join(f"{name}: {reason}" for name, reason in failures.items())
        raise MixlabError(
            f"No attention kernel passed its check on {heads.device}, so try another "
            f"compute.kernel. {reasons}"
        )
    return Choice(min(seconds, key=seconds.__getitem__), failures, seconds)


def _example(heads: Heads, length: int) -> tuple[list[Tensor], Spans]:
    """q, k, v and a gradient, under sinks, a growing prefix and a window, with some empty rows."""
    query = np.arange(length)
    near = (query - 100).clip(min=0)
    sinks = near.clip(max=3)
    edges = [0 * query, sinks, sinks + near // 16, sinks + near // 16 + near // 2, near, query + 1]
    ranges = np.stack(edges, axis=-1).reshape(length, 3, 2)
    ranges[:, 1] = ranges[:, 1].clip(max=near[:, None])
    holed = ranges.copy()
    holed[::7] = holed[-150:] = 0
    draw = torch.Generator().manual_seed(0)
    tensors = [
        torch.randn(2, length, count, heads.dim, generator=draw).to(heads.device, heads.dtype)
        for count in (heads.heads, heads.kv_heads, heads.kv_heads, heads.heads)
    ]
    return [x.transpose(1, 2) for x in tensors], Spans(np.stack([ranges, holed]))


def _both_passes(backend: Backend, tensors: list[Tensor], spans: Spans) -> list[Tensor]:
    q, k, v = (x.detach().requires_grad_() for x in tensors[:3])
    out = backend(q, k, v, spans)
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), tensors[3])]


def _check(backend: Backend, heads: Heads) -> None:
    tensors, spans = _example(heads, CHECKED_LENGTH)
    found = _both_passes(backend, tensors, spans)
    exact = _both_passes(reference_attention, [x.double() for x in tensors], spans)
    for name, ours, theirs in zip(("the output", "dq", "dk", "dv"), found, exact, strict=True):
        error = float((ours - theirs).abs().max() / theirs.abs().max())
        if not error <= TOLERANCES[heads.dtype]:
            raise ArithmeticError(f"{name} differs from the reference by {error:.2g}.")


def _time(backend: Backend, heads: Heads) -> float:
    tensors, spans = _example(heads, TIMED_LENGTH)
    times = []
    for _ in range(4):  # the first also compiles
        began = time.perf_counter()
        float(_both_passes(backend, tensors, spans)[-1].sum())  # waits for the device
        times.append(time.perf_counter() - began)
    return min(times)
