"""PyTorch's fused AdamW."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from mixlab.settings import Real
from mixlab.train.optimizers.optimizer import OptimizerKind

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


class AdamW(OptimizerKind):
    """Adam with decoupled weight decay."""

    kind: Literal["adamw"] = "adamw"
    beta1: Real = Field(default=0.9, ge=0, lt=1)
    """The decay rate of the gradient's moving average."""
    beta2: Real = Field(default=0.95, ge=0, lt=1)
    """The decay rate of the squared gradient's moving average."""
    eps: Real = Field(default=1e-8, gt=0)
    """The small number that is added to the update's denominator."""

    def build(
        self, matrices: "list[Tensor]", others: "list[Tensor]", weight_decay: float
    ) -> "list[Optimizer]":
        import torch

        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        return [torch.optim.AdamW(groups, betas=(self.beta1, self.beta2), eps=self.eps, fused=True)]
