"""Muon for the blocks' matrices, and AdamW for the rest."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from mixlab.settings import Real
from mixlab.train.optimizers.adamw import AdamW
from mixlab.train.optimizers.optimizer import OptimizerKind

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


class Muon(OptimizerKind):
    """Orthogonalised momentum for the blocks' matrices, and default AdamW for the rest.

    Updates are scaled to AdamW's usual size, so one `lr` serves both.
    """

    kind: Literal["muon"] = "muon"
    momentum: Real = Field(default=0.95, ge=0, lt=1)
    """The decay of the Nesterov momentum."""

    def build(
        self, matrices: "list[Tensor]", others: "list[Tensor]", weight_decay: float
    ) -> "list[Optimizer]":
        from mixlab.train.optimizers.muon_update import MuonOptimizer

        rest = AdamW().build([], others, 0.0) if others else []
        return [MuonOptimizer(matrices, self.momentum, weight_decay), *rest]
