"""Eviction by chance: the control that any other policy should beat."""

from typing import TYPE_CHECKING, Literal

from mixlab.model.policies.policy import LayerKV, Policy

if TYPE_CHECKING:
    from torch import Tensor


class RandomControl(Policy):
    """Keeps tokens drawn by the seed, apart for each layer and head."""

    kind: Literal["random"] = "random"

    @property
    def is_random(self) -> bool:
        return True

    def keep(self, layer: LayerKV, entries: int) -> "Tensor":
        import torch

        return torch.rand(layer.keys.shape[:2], generator=layer.draw).topk(entries).indices
