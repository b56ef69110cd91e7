"""Named meshes over the workers. Ranks that are next to each other share a machine."""

import os
from functools import cache
from typing import TYPE_CHECKING

from torch import distributed

from mixlab.train.parallel_context import ParallelContext

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def workers_per_node(group: ParallelContext) -> int:
    """All the workers, if the launcher does not say or the machines hold unequal numbers."""
    counts = set(group.gather(int(os.environ.get("LOCAL_WORLD_SIZE", group.size))))
    count = counts.pop()
    return group.size if counts or group.size % count else count


def batch_mesh(device: str, context_parallel: int) -> "DeviceMesh":
    """Ranks along `data` take different rows, and those along `context` share each row."""
    return _mesh(distributed.group.WORLD, device, ("data", "context"), context_parallel)


def weight_mesh(device: str, shards: int) -> "DeviceMesh":
    """Ranks along `shard` divide each weight, and those along `replicate` hold copies."""
    names = ("replicate", "shard") if shards < distributed.get_world_size() else ("shard",)
    return _mesh(distributed.group.WORLD, device, names, shards)


@cache  # A mesh's communicators keep GPU memory, so the runs of one process group share them.
def _mesh(world: object, device: str, names: tuple[str, ...], inner: int) -> "DeviceMesh":
    from torch.distributed.device_mesh import init_device_mesh

    shape = (distributed.get_world_size() // inner, inner)
    return init_device_mesh(device, shape[-len(names) :], mesh_dim_names=names)
