"""The Muon optimizer's update, divided among the workers.

It equals `torch.optim.Muon` with `match_rms_adamw`, but for two things: workers divide the
matrices among them, and a CPU iterates in fp32, where bf16 is slow.
"""

from typing import Any

import torch
from torch import Tensor, distributed

from mixlab.train.parallel_context import ParallelContext
from mixlab.train.shards import is_sharded, local_tensor, row_counts, shard_count

_QUINTIC = (3.4445, -4.7750, 2.0315)


def newton_schulz(matrix: Tensor) -> Tensor:
    """Orthogonalise a matrix by five Newton-Schulz steps, which bring singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return newton_schulz(matrix.T).T
    x: Tensor = matrix / matrix.norm().clamp(min=1e-7)
    a, b, c = _QUINTIC
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class MuonOptimizer(torch.optim.Optimizer):
    def __init__(self, matrices: list[Tensor], momentum: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "momentum": momentum, "weight_decay": weight_decay})
        self.workers = ParallelContext()

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            # Each worker takes one matrix of a round, so those of a round should cost alike.
            matrices = sorted(group["params"], key=lambda matrix: matrix.numel())
            sharded = is_sharded(matrices[0])
            each = shard_count(matrices[0]) if sharded else self.workers.size
            for start in range(0, len(matrices), each):
                some = matrices[start : start + each]
                directions = [self._direction(matrix, group["momentum"]) for matrix in some]
                if sharded:
                    updates = _orthogonalise_shards(directions, some)
                else:
                    updates = _orthogonalise_replicas(directions, self.workers)
                for matrix, update in zip(some, updates, strict=True):
                    size = group["lr"] * 0.2 * max(matrix.shape) ** 0.5
                    local_tensor(matrix).mul_(1 - group["lr"] * group["weight_decay"])
                    local_tensor(matrix).sub_(update, alpha=size)

    def _direction(self, matrix: Tensor, decay: float) -> Tensor:
        """Update the momentum, and return this worker's rows of the Nesterov direction."""
        if not self.state[matrix]:
            self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        gradient, momentum = local_tensor(matrix.grad), local_tensor(self.state[matrix]["momentum"])
        direction = gradient.lerp(momentum.lerp_(gradient, 1 - decay), decay)
        return direction.bfloat16() if direction.is_cuda else direction


def _orthogonalise_replicas(directions: list[Tensor], workers: ParallelContext) -> list[Tensor]:
    """Rank n orthogonalises the nth matrix, and broadcasts it."""
    if workers.size == 1:
        return [newton_schulz(direction) for direction in directions]
    if workers.rank < len(directions):
        directions[workers.rank].copy_(newton_schulz(directions[workers.rank]))
    for rank, direction in enumerate(directions):
        distributed.broadcast(direction, src=rank)
    return directions


def _orthogonalise_shards(directions: list[Tensor], matrices: list[Any]) -> list[Tensor]:
    """Rank n gathers the nth matrix, orthogonalises it, and sends each rank its rows back."""
    ranks = matrices[0].device_mesh.get_group("shard")
    own = matrices[ranks.rank()] if ranks.rank() < len(matrices) else None
    sizes = [x.numel() for x in directions] + [0] * (ranks.size() - len(directions))
    own_sizes = [0] * ranks.size() if own is None else [n * own.shape[1] for n in row_counts(own)]
    rows = torch.cat([direction.flatten() for direction in directions])
    whole = rows.new_empty(sum(own_sizes))
    distributed.all_to_all_single(whole, rows, own_sizes, sizes, group=ranks)
    if own is not None:
        whole = newton_schulz(whole.view(own.shape)).contiguous().flatten()
    distributed.all_to_all_single(rows, whole, sizes, own_sizes, group=ranks)
    return [part.view_as(x) for part, x in zip(rows.split(sizes), directions, strict=False)]
