"""The running mean of the weights over a run's last steps (Izmailov et al., arXiv 1803.05407)."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from mixlab.train.shards import local_tensor

AVERAGE = "weight_average"


class WeightAverage:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = list(weights)
        self.state: defaultdict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        """The means so far, laid out like an optimizer's state so that checkpoints hold them."""

    def add(self, count: int) -> None:
        """Take the present weights into the mean, as the last of `count`."""
        for weight in self._weights:
            if count == 1:
                self.state[weight][AVERAGE] = torch.zeros_like(weight)
            local_tensor(self.state[weight][AVERAGE]).lerp_(local_tensor(weight), 1 / count)

    def apply(self) -> None:
        """Replace the weights by their means, and forget those."""
        for weight in self._weights:
            local_tensor(weight).copy_(local_tensor(self.state.pop(weight)[AVERAGE]))
