"""A step's micro-batches side by side on a CPU, each lane with its own share of the threads.

Threads that split every operation meet at a barrier after each, and lanes meet once a step.
Gradients are added in a fixed order, so a run still repeats bit for bit.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class MicroBatchThreads:
    def __init__(self, count: int, weights: Sequence[Tensor]) -> None:
        self.weights, self.threads = weights, torch.get_num_threads()
        self._lanes = [ThreadPoolExecutor(1) for _ in range(count)]
        for lane in self._lanes:
            lane.submit(torch.get_num_threads).result()  # or torch would set it on first use
            lane.submit(torch.set_num_threads, max(1, self.threads // count)).result()
        torch.set_num_threads(self.threads)  # which is also the default of threads to come

    def backward(
        self, forward: Callable[[T], tuple[Tensor, Tensor]], passes: list[T]
    ) -> list[Tensor]:
        """`forward` gives a loss and a by-product. Sets the gradients, and returns by-products."""
        count, products = len(self._lanes), [torch.empty(0)] * len(passes)

        def run(first: int) -> Sequence[Tensor]:
            sums: Sequence[Tensor] = ()
            for index in range(first, len(passes), count):
                loss, products[index] = forward(passes[index])
                sums = _added(sums, torch.autograd.grad(loss, self.weights))
            return sums

        totals: Sequence[Tensor] = ()
        for future in [lane.submit(run, first) for first, lane in enumerate(self._lanes)]:
            totals = _added(totals, future.result())
        for weight, total in zip(self.weights, totals, strict=True):
            weight.grad = total
        return products


def _added(sums: Sequence[Tensor], more: Sequence[Tensor]) -> Sequence[Tensor]:
    for total, part in zip(sums, more, strict=False):
        total.add_(part)
    return sums or more
