"""What a piece of work asks of the cluster, and what the cluster has."""

from datetime import timedelta
from typing import NamedTuple


class Capacity(NamedTuple):
    cpus: float
    gpus: float
    node_cpus: int
    """The cores of the largest machine."""
    node_gpus: int


class Resources(NamedTuple):
    workers: int = 1
    threads: int = 1
    gpu: float = 0
    """The part of a GPU that each worker takes."""
    local_files: bool = False
    """It reads files that the machine which planned it has, and others may not."""

    def cpus_each(self, capacity: Capacity) -> float:
        """What to reserve per worker. Workers share cores rather than wait for ever for more."""
        each = min(self.threads, capacity.node_cpus, capacity.cpus / self.workers)
        return int(each) if each >= 1 else int(each * 1000) / 1000

    def load(self, capacity: Capacity) -> float:
        """The part of the cluster that the work takes, up to 1."""
        cpu = self.workers * self.cpus_each(capacity) / max(1, capacity.cpus)
        return min(1, max(cpu, self.workers * self.gpu / max(1, capacity.gpus)))


def collective_timeout(wait: float) -> timedelta:
    """For a process group and its store. One rank may be compiling or uploading for a long time.

    It outlasts `compute.wait`, so that the barrier which names late ranks fails first.
    """
    return timedelta(seconds=max(1800, wait + 60))
