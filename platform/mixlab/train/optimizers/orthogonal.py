"""Muon's update.

It equals `torch.optim.Muon` with `match_rms_adamw`, but for two things: a sharded matrix is
gathered once rather than multiplied in shards, and a CPU iterates in fp32, where bf16 is slow.
"""

from typing import Any

import torch
from torch import Tensor

from mixlab.train.shards import local, rows_of, whole

_QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix.bfloat16() if matrix.is_cuda else matrix
    x = x / x.norm().clamp(min=1e-7)
    a, b, c = _QUINTIC
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Orthogonal(torch.optim.Optimizer):
    def __init__(self, matrices: list[Tensor], momentum: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                if not self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
                momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - group["momentum"])
                update = orthogonalised(whole(matrix.grad.lerp(momentum, group["momentum"])))
                size = group["lr"] * 0.2 * max(matrix.shape) ** 0.5
                local(matrix).mul_(1 - group["lr"] * group["weight_decay"])
                local(matrix).sub_(update[rows_of(matrix)], alpha=size)
