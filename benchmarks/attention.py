"""`span_attention` against dense causal attention and FlexAttention, forward plus backward.

The peer gets the raw tokens alone. mixlab also carries their gists and sinks, at its own cost.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
from harness import Row, in_turns, main
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mixlab.kernels import Spans, span_attention
from mixlab.model.layouts.full import Full
from mixlab.model.layouts.gist import Gist
from mixlab.model.layouts.layout import Layout
from mixlab.model.layouts.window import Window
from mixlab.train.meters import peak_memory, reset_peak_memory

DENSE = "dense causal SDPA"
CPU, GPU = (4, 64, "cpu", torch.float32), (32, 128, "cuda", torch.bfloat16)
Shape = tuple[int, int, str, torch.dtype]


def both_passes(attend: Callable[..., Tensor], length: int, shape: Shape) -> Callable[[], object]:
    heads, dim, device, dtype = shape
    q, k, v, grad = torch.randn(4, 1, heads, length, dim, device=device, dtype=dtype).unbind()
    inputs = [x.requires_grad_() for x in (q, k, v)]
    return lambda: torch.autograd.grad(attend(*inputs), inputs, grad)


def dense(tokens: int, shape: Shape) -> Callable[[], object]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=True)

    return both_passes(attend, tokens, shape)


def ours(
    layout: Layout, tokens: int, shape: Shape, kernel: str = "auto", document: int | None = None
) -> Callable[[], object]:
    """The spans are tiled once, as they are for all of a model's layers."""
    ranges = layout.arrange(np.arange(tokens)[None] % (document or tokens)).patterns[0].ranges
    attend = partial(span_attention, spans=Spans(ranges), kernel=kernel)
    return both_passes(attend, ranges.shape[1], shape)


def against_dense(
    cases: dict[str, tuple[Layout, float]], tokens: int, shape: Shape, threads: int = 1
) -> Iterator[Row]:
    torch.set_num_threads(threads)
    contenders = {case: ours(layout, tokens, shape) for case, (layout, _) in cases.items()}
    seconds = in_turns({DENSE: dense(tokens, shape), **contenders}, repeats=7)
    for case, (_, target) in cases.items():
        detail = f"{seconds[DENSE]:.3g} s against {seconds[case]:.3g} s"
        yield Row(case, DENSE, seconds[DENSE] / seconds[case], target, detail)


def against_flex() -> Iterator[Row]:
    """The hybrid layout's layers are `window` and `full`, so it is covered too."""
    layouts = {
        "full": (Full(), None),
        "packed": (Full(), 3000),
        "window": (Window(window=4096), None),
        "gist4": (Gist(), None),
        "gist8": (Gist(ratio=8), None),
    }
    ratios = {}
    for name, (layout, document) in layouts.items():
        torch.compiler.reset()  # so that FlexAttention compiles for this very shape
        kernels = {
            kernel: ours(layout, 32768, GPU, kernel, document) for kernel in ("triton", "flex")
        }
        seconds = in_turns(kernels, repeats=7)
        ratios[name] = seconds["flex"] / seconds["triton"]
    detail = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
    yield Row("gpu-flex", "FlexAttention", min(ratios.values()), 1.0, detail)


def bytes_used(tokens: int) -> int:
    """How far one pass, with its inputs and tiling, raises a fresh process's peak memory."""
    torch.set_num_threads(1)
    ours(Gist(), 512, CPU)()
    reset_peak_memory(cpu := torch.device("cpu"))
    before = peak_memory(cpu)
    ours(Gist(), tokens, CPU)()
    return peak_memory(cpu) - before


def memory() -> Iterator[Row]:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        small, large = pool.map(bytes_used, [4096, 40960])
    detail = f"{small / 1e6:.0f} MB at 4,096 tokens and {large / 1e6:.0f} MB at 40,960"
    yield Row("memory", "linear growth", 10 * small / large, 0.8, detail)


if __name__ == "__main__":
    one = {"gist4": (Gist(), 2.6), "gist8": (Gist(ratio=8), 5.0), "full": (Full(), 0.95)}
    on_gpu: dict[str, tuple[Layout, float]] = {
        "gpu-gist4": (Gist(), 2.7),
        "gpu-gist8": (Gist(ratio=8), 5.0),
    }
    main(
        {
            tuple(one): partial(against_dense, one, 16384, CPU),
            ("gist4-threads",): partial(
                against_dense, {"gist4-threads": (Gist(), 2.2)}, 16384, CPU, threads=2
            ),
            ("memory",): memory,
            tuple(on_gpu): partial(against_dense, on_gpu, 32768, GPU),
            ("gpu-flex",): against_flex,
        }
    )
