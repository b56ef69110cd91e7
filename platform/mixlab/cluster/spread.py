"""Runs a step's parts side by side: on Ray, or without services in this machine's processes."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
RETRIES = 2


class Spread(Protocol):
    def __call__(self, jobs: Sequence[Callable[[], T]], *, here: bool) -> Iterator[T]:
        """Results and errors come in the jobs' order. `here` keeps them on this machine."""


def _on_one_core(job: Callable[[], T]) -> T:
    before = os.environ.get("TOKENIZERS_PARALLELISM", "true")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        return job()
    finally:
        os.environ["TOKENIZERS_PARALLELISM"] = before


def in_processes(jobs: Sequence[Callable[[], T]], *, here: bool) -> Iterator[T]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pool = ProcessPoolExecutor(min(len(jobs), cores or 1), multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(_on_one_core, jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def on_ray(jobs: Sequence[Callable[[], T]], *, here: bool) -> Iterator[T]:
    """For a step on a Ray worker, which gives its own core up while it waits."""
    import ray
    from ray.exceptions import RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    options: dict[str, Any] = {"num_cpus": 1, "max_retries": RETRIES}
    most = 4 * int(ray.cluster_resources().get("CPU", 1))
    if here and sum(node["Alive"] for node in ray.nodes()) > 1:  # a head may offer no cores
        node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
        options, most = options | {"num_cpus": 0, "scheduling_strategy": node}, os.cpu_count() or 1
    task: Any = ray.remote(**options)(_on_one_core)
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
