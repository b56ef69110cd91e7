"""Run the parts of a step in parallel, on Ray or in a local process pool."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
RETRIES = 2


class ParallelMap(Protocol):
    def __call__(self, jobs: Sequence[Callable[[], T]], *, here: bool) -> Iterator[T]:
        """Yield the jobs' results in order. With `here`, the jobs run on this machine."""


def _on_one_core(job: Callable[[], T]) -> T:
    before = os.environ.get("TOKENIZERS_PARALLELISM", "true")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        return job()
    finally:
        os.environ["TOKENIZERS_PARALLELISM"] = before


def usable_cores() -> int:
    """Return the number of cores, within a container's limit and the process's affinity."""
    import joblib

    return int(joblib.cpu_count())


def map_in_processes(jobs: Sequence[Callable[[], T]], *, here: bool) -> Iterator[T]:
    workers = min(len(jobs), usable_cores())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(_on_one_core, jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def _one_core_here() -> dict[str, Any]:
    """Return Ray's options for a part on this node, such that all parts share its cores.

    A head node may offer no cores, and other work may hold a node's cores for hours. On a cluster,
    a part therefore reserves a share of Ray's `node:IP` resource, which Ray itself hardly uses.
    """
    import ray

    from mixlab.cluster.connection import node_sizes, this_node

    options: dict[str, Any] = {"num_cpus": 1, "scheduling_strategy": this_node()}
    if len(nodes := node_sizes()) > 1 or not nodes[0].cpus:
        share = int(9000 / usable_cores()) / 10_000
        options |= {"num_cpus": 0, "resources": {f"node:{ray.util.get_node_ip_address()}": share}}
    return options


def map_on_ray(jobs: Sequence[Callable[[], T]], *, here: bool) -> Iterator[T]:
    """Run the jobs as Ray tasks. The calling worker gives up its own core while it waits."""
    import ray
    from ray.exceptions import RayTaskError

    from mixlab.cluster.connection import capacity

    options: dict[str, Any] = _one_core_here() if here else {"num_cpus": 1}
    most = 4 * (usable_cores() if here else int(capacity().cpus))
    task: Any = ray.remote(max_retries=RETRIES, **options)(_on_one_core)
    running: deque[Any] = deque()
    try:
        for job in jobs:
            if len(running) >= most:
                yield ray.get(running.popleft())
            running.append(task.remote(job))
        while running:
            yield ray.get(running.popleft())
    except RayTaskError as error:
        raise error.cause from error
    finally:
        for left in running:
            ray.cancel(left)
