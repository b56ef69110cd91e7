"""What every optimizer offers."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from mixlab.settings import Method

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


class OptimizerKind(Method):
    @abstractmethod
    def build(
        self, matrices: "list[Tensor]", others: "list[Tensor]", weight_decay: float
    ) -> "list[Optimizer]":
        """`matrices` are the blocks', which alone decay. The loop sets every group's `lr`.

        To be checkpointed, each piece of state is a scalar tensor or has its parameter's shape.
        """
