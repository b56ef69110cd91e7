"""Call one function on a group of Ray workers, from a process that does not itself run Ray."""

from collections.abc import Callable
from typing import TypeVar, cast

from mixlab.cluster.child import Parent, Result, child_main, start_child
from mixlab.cluster.resources import CLUSTER_READY, Resources
from mixlab.credentials import filter_secrets
from mixlab.environment import service_environment, writable_home

T = TypeVar("T")


def call_on_workers(
    function: Callable[[], T], workers: int, *, gpu: bool, say: Callable[[str], None]
) -> T:
    """Run the function on Ray Train workers in a process group, and return rank 0's result.

    The workers are on the external cluster or on this machine, with a GPU each if `gpu` is set.
    The function and its result must pickle. `say` is told what a small cluster is waiting for.
    Any failure is raised as a MixlabError.
    """
    resources, log = Resources(workers, gpu=int(gpu)), writable_home() / "logs" / "workers.log"
    environment = filter_secrets(service_environment(), "ray", "s3", "hub")
    with start_child(__name__, function, resources, environment=environment, log=log) as child:
        return cast(T, child.result("The process that started the workers died.", say))


def _call(parent: Parent, function: Callable[[], object], resources: Resources) -> None:
    from mixlab.cluster.connection import connect
    from mixlab.cluster.pool import WorkerPool

    connect(parent.scratch)
    pool = WorkerPool(parent.scratch, print, on_wait=lambda why: parent.emit(why or CLUSTER_READY))
    parent.emit(Result(pool.run_in_group(function, resources, "call")))


if __name__ == "__main__":
    child_main(_call)
