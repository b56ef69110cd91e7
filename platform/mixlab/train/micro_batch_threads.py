"""Run a step's micro-batches on parallel threads, each with its own share of a CPU's cores.

Intra-op threads meet at a barrier after every operation, and these threads meet once a step.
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
        self._executors = [ThreadPoolExecutor(1) for _ in range(count)]
        for executor in self._executors:
            executor.submit(torch.get_num_threads).result()  # or torch would set it on first use
            executor.submit(torch.set_num_threads, max(1, self.threads // count)).result()
        torch.set_num_threads(self.threads)  # which is also the default of threads to come

    def backward(
        self, forward: Callable[[T], tuple[Tensor, Tensor]], passes: list[T]
    ) -> list[Tensor]:
        """Set the gradients of the losses that `forward` returns, and return its second results."""
        count, results = len(self._executors), [torch.empty(0)] * len(passes)

        def run(first: int) -> Sequence[Tensor]:
            sums: Sequence[Tensor] = ()
            for index in range(first, len(passes), count):
                loss, results[index] = forward(passes[index])
                sums = _accumulate(sums, torch.autograd.grad(loss, self.weights))
            return sums

        totals: Sequence[Tensor] = ()
        for future in [each.submit(run, first) for first, each in enumerate(self._executors)]:
            totals = _accumulate(totals, future.result())
        for weight, total in zip(self.weights, totals, strict=True):
            weight.grad = total
        return results


def _accumulate(sums: Sequence[Tensor], more: Sequence[Tensor]) -> Sequence[Tensor]:
    for total, part in zip(sums, more, strict=False):
        total.add_(part)
    return sums or more
