"""Treats a tensor that FSDP has split by rows, and a plain one, alike."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # a DTensor, whose module takes a second to import


def local_tensor(tensor: Any) -> Tensor:
    """This worker's rows, sharing their memory."""
    with torch.no_grad():
        rows: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
        return rows.detach()


def full_tensor(tensor: Any) -> Tensor:
    """All the rows. Every worker must ask."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def rows_of(tensor: Any) -> slice:
    """Where this worker's rows lie in the whole."""
    if not is_sharded(tensor):
        return slice(0, len(tensor))
    each = -(-len(tensor) // tensor.device_mesh.size(-1))
    start = min(len(tensor), each * tensor.device_mesh.get_coordinate()[-1])
    return slice(start, start + len(local_tensor(tensor)))


def shard_count(tensor: Any) -> int:
    """The first this many ranks hold each row once. Under HSDP the others hold copies."""
    count: int = tensor.device_mesh.size(-1) if is_sharded(tensor) else 1
    return count


def row_counts(tensor: Any) -> list[int]:
    """How many rows each of those ranks holds."""
    each = -(-len(tensor) // shard_count(tensor))
    return [max(0, min(each, len(tensor) - rank * each)) for rank in range(shard_count(tensor))]
