"""The ranks that train one run together, with their device meshes and collectives."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import distributed

from mixlab.errors import MixlabError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")

WEEK = 7 * 24 * 3600

_ALONE = ContextVar("alone", default=False)


@contextmanager
def single_process() -> Iterator[None]:
    """Make `ParallelContext` mean this process alone, for work that other ranks do not join."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


class ParallelContext:
    """This process's place in torch's default process group. Without one, it is a lone rank.

    Ranks share objects after work of unequal length, such as a download. So they first meet in a
    barrier for up to `wait` seconds, which leaves NCCL's short timeout to the training steps.
    """

    def __init__(self, wait: float = WEEK, context_parallel: int = 1) -> None:
        joined = distributed.is_initialized() and not _ALONE.get()
        self.rank = distributed.get_rank() if joined else 0
        self.size = distributed.get_world_size() if joined else 1
        self.is_main, self.wait = self.rank == 0, wait
        self.cp_size, self.dp_size = context_parallel, self.size // context_parallel
        self.dp_rank, self.cp_rank = divmod(self.rank, context_parallel)

    def batch_mesh(self, device: str) -> "DeviceMesh":
        """Ranks along `data` take different rows, and ranks along `context` share each row."""
        return _mesh(distributed.group.WORLD, device, ("data", "context"), self.cp_size)

    def weight_mesh(self, device: str, replicas: int) -> "DeviceMesh":
        """Ranks along `shard` divide each weight, and ranks along `replicate` hold copies."""
        names = ("replicate", "shard") if replicas > 1 else ("shard",)
        return _mesh(distributed.group.WORLD, device, names, self.size // replicas)

    def workers_per_node(self) -> int:
        """Count all workers as one node if the launcher does not say, or if nodes are unequal."""
        counts = set(self.gather(int(os.environ.get("LOCAL_WORLD_SIZE", self.size))))
        count = counts.pop()
        return self.size if counts or self.size % count else count

    def all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            self.barrier()
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            self.barrier()
            distributed.broadcast_object_list(box, src=0)
        return box[0]

    def barrier(self) -> None:
        """Wait on the host for all ranks. A rank that gives up names those that are late."""
        if self.size == 1:
            return
        assert distributed.group.WORLD
        store = distributed.group.WORLD.get_group_store()
        number = store.add(f"mixlab/barriers/{self.rank}", 1)
        if store.add(f"mixlab/arrived/{number}", 1) == self.size:
            store.set(f"mixlab/open/{number}", "")
        try:
            store.wait([f"mixlab/open/{number}"], timedelta(seconds=self.wait))
        except RuntimeError:  # Each kind of store has its own error for a timeout.
            late = [
                rank
                for rank in range(self.size)
                if store.add(f"mixlab/barriers/{rank}", 0) < number
            ]
            if late:
                raise MixlabError(
                    f"Worker(s) {', '.join(map(str, late))} of {self.size} kept the others waiting "
                    f"for {self.wait:,.0f} s. Check their machines and how fast they reach the "
                    "artifact store, or raise compute.wait."
                ) from None


@cache  # A mesh's communicators keep GPU memory, so the runs of one process group share them.
def _mesh(world: object, device: str, names: tuple[str, ...], inner: int) -> "DeviceMesh":
    """Neighbouring ranks, which share a machine, lie along the last of the named axes."""
    from torch.distributed.device_mesh import init_device_mesh

    shape = (distributed.get_world_size() // inner, inner)
    return init_device_mesh(device, shape[-len(names) :], mesh_dim_names=names)
