"""The workers, cores and GPUs that a job needs, and those that a cluster has."""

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
    """The fraction of a GPU that each worker takes."""
    local_files: bool = False
    """Whether the job reads files that only the machine which planned it is known to have."""

    def cpus_each(self, capacity: Capacity) -> float:
        """Return the cores to reserve per worker. Workers share cores if there are too few."""
        each = min(self.threads, capacity.node_cpus, capacity.cpus / self.workers)
        return int(each) if each >= 1 else int(each * 1000) / 1000

    def load(self, capacity: Capacity) -> float:
        """Return the fraction of the cluster that the job takes, at most 1."""
        cpu = self.workers * self.cpus_each(capacity) / max(1, capacity.cpus)
        return min(1, max(cpu, self.workers * self.gpu / max(1, capacity.gpus)))


def collective_timeout(wait: float) -> timedelta:
    """Return the timeout of a process group and its store.

    One rank may compile or upload for a long time. The timeout exceeds `compute.wait`, so that the
    barrier that names the late ranks fails first.
    """
    return timedelta(seconds=max(1800, wait + 60))
