"""Functions that treat FSDP's row-sharded DTensors and plain tensors alike."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # a DTensor, whose module takes a second to import


def local_tensor(tensor: Any) -> Tensor:
    """Return this worker's rows, which share the tensor's memory."""
    with torch.no_grad():
        rows: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
        return rows.detach()


def full_tensor(tensor: Any) -> Tensor:
    """Gather all the rows. Every worker must call this."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def _shard_axis(tensor: Any) -> int:
    """Return the axis of a DTensor's mesh along which its rows are divided."""
    return [placement.is_shard(0) for placement in tensor.placements].index(True)


def shard_count(tensor: Any) -> int:
    """Return how many ranks hold each row once. Under HSDP the later ranks hold copies."""
    count: int = tensor.device_mesh.size(_shard_axis(tensor)) if is_sharded(tensor) else 1
    return count


def row_counts(tensor: Any) -> list[int]:
    """Return how many rows each of those ranks holds."""
    each = -(-len(tensor) // shard_count(tensor))
    return [max(0, min(each, len(tensor) - rank * each)) for rank in range(shard_count(tensor))]


def rows_of(tensor: Any) -> slice:
    """Return where this worker's rows lie in the full tensor."""
    rank = tensor.device_mesh.get_local_rank(_shard_axis(tensor)) if is_sharded(tensor) else 0
    counts = row_counts(tensor)
    return slice(sum(counts[:rank]), sum(counts[: rank + 1]))
