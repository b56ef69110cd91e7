"""StreamingLLM (arXiv 2309.17453)."""

from typing import TYPE_CHECKING, Literal

from mixlab.model.policies.policy import LayerKV, Policy
from mixlab.settings import Whole

if TYPE_CHECKING:
    from torch import Tensor


class Streaming(Policy):
    """StreamingLLM: the first tokens and a rolling window, with positions counted within the
    cache. With `bits` the window stops rolling."""

    kind: Literal["streaming"] = "streaming"
    sinks: Whole = 4
    """The first tokens. They give way if the budget would leave no other."""

    @property
    def rolls(self) -> bool:
        return self.bits is None

    def moving_sinks(self, entries: int) -> int:
        return min(self.sinks, entries - 1)

    def keep(self, layer: LayerKV, entries: int) -> "Tensor":
        import torch

        kept = torch.arange(entries, device=layer.keys.device)
        kept[self.moving_sinks(entries) :] += layer.keys.shape[1] - entries
        return kept[None]
