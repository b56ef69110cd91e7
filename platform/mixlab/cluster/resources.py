"""The workers, cores and GPUs that a job needs, and whether a cluster's nodes can hold them."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

MAX_PER_CORE = 8
"""The most workers that may share a core."""
CLUSTER_READY = "The cluster is now large enough."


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


ResourcesFor = Callable[[Capacity], Resources]
"""Returns a step's resources on a cluster of a given capacity. Only the threads depend on it."""


class NodeSize(NamedTuple):
    cpus: float
    gpus: float
    managed: bool = False
    """Whether KubeRay or Ray's launcher started the node, so that an autoscaler may add more."""


class Placement(NamedTuple):
    resources: Resources
    cpus: float
    """The cores to reserve for each worker, or to ask an autoscaler for if there is a shortfall."""
    shortfall: str | None = None
    """What is missing, such as "64 GPUs; the cluster has 8"."""

    def bundles(self) -> list[dict[str, float]]:
        """Return the resources of each worker as Ray's bundles."""
        gpu = {"GPU": self.resources.gpu} if self.resources.gpu else {}
        return [{"CPU": self.cpus, **gpu}] * self.resources.workers

    def fits(self, nodes: Sequence[NodeSize]) -> bool:
        needs = self.resources
        return not self.cpus or _room(nodes, self.cpus, needs.gpu) >= needs.workers


def capacity_of(nodes: Sequence[NodeSize]) -> Capacity:
    """Return the nodes' total capacity, with at least one core so that callers can divide by it."""
    cpus, gpus = [node.cpus for node in nodes], [node.gpus for node in nodes]
    return Capacity(max(1, sum(cpus)), sum(gpus), int(max([1, *cpus])), int(max([0, *gpus])))


def place(needs_on: ResourcesFor, nodes: Sequence[NodeSize]) -> Placement:
    """Size a job for the nodes, as if all were free. A GPU job ignores those that have no GPU.

    On a managed cluster, workers wait for the threads that the user asked for, and CPU workers
    for a core each. Elsewhere they share the cores that there are.
    """
    smallest = needs_on(capacity_of([]))
    usable = [node for node in nodes if node.gpus or not smallest.gpu]
    capacity = capacity_of(usable)
    needs = needs_on(capacity)
    managed = any(node.managed for node in nodes)
    whole_cores = managed and (smallest.threads > 1 or not needs.gpu)
    least = smallest.threads if whole_cores else 1 / MAX_PER_CORE
    cpus = max(least, needs.cpus_each(capacity))
    while not Placement(needs, cpus).fits(usable):
        if cpus <= least:
            return Placement(smallest, smallest.threads, _shortfall(smallest, usable))
        cpus = max(least, cpus - 1 if cpus > 1 else int(cpus * 500) / 1000)
    return Placement(needs, cpus)


def _room(nodes: Sequence[NodeSize], cpus: float, gpu: float) -> int:
    """Return how many such workers fit on the nodes. No worker spans two nodes."""
    return sum(
        int(min(node.cpus / cpus, node.gpus / gpu if gpu else float("inf")) + 1e-6)
        for node in nodes
    )


def _shortfall(needs: Resources, nodes: Sequence[NodeSize]) -> str:
    gpus, cpus = sum(node.gpus for node in nodes), sum(node.cpus for node in nodes)
    if needs.gpu and gpus < needs.workers:
        return f"{_count(needs.workers, 'GPU')}; the cluster has {gpus:g}"
    where = " beside its GPUs" if needs.gpu else ""
    if cpus < needs.workers * needs.threads:
        return f"{_count(needs.workers * needs.threads, 'core')}; the cluster has {cpus:g}{where}"
    return (
        f"nodes that hold {_count(needs.workers, 'worker')} of {_count(needs.threads, 'core')}; "
        f"the cluster's hold {_room(nodes, needs.threads, needs.gpu)}{where}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
