"""Run functions on Ray: single-device work as tasks, and distributed work under Ray Train.

A job first waits until the cluster is large enough, and fails if the cluster stays too small.
CPU work goes to warm, reused processes. GPU work gets a process of its own, because CUDA reads
CUDA_VISIBLE_DEVICES only once and holds memory on the card until the process ends.
"""

import gc
import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from mixlab.cluster import connection
from mixlab.cluster.hardware import uses_external_cluster
from mixlab.cluster.parallel_map import usable_cores
from mixlab.cluster.resources import (
    Capacity,
    Placement,
    Resources,
    ResourcesFor,
    capacity_of,
    place,
)
from mixlab.errors import MixlabError

POLL_SECONDS = 0.5

T = TypeVar("T")
Message = dict[str, Any]
Send = Callable[[Message], None]
Job = Callable[[Send], None]
OnWait = Callable[[str | None], None]
"""A callback that gets a sentence about what a job waits for, and None when the wait is over."""


class ClusterTooSmallError(MixlabError):
    """An external cluster did not get the GPUs or cores that a job needs in time."""


class Admission:
    """Tracks the cluster's size for one study. Each waiting step calls it from its own thread."""

    def __init__(self, wait: float, on_wait: OnWait, closed: threading.Event) -> None:
        self.wait, self.on_wait, self.closed = wait, on_wait, closed
        self.external, self.nodes = uses_external_cluster(), connection.node_sizes()
        self._shortfalls: dict[int, str] = {}
        """The resources that each waiting thread lacks, by thread id."""
        self._lock = threading.Lock()
        self._gave_up: str | None = None
        threading.Thread(target=self._watch_nodes, daemon=True).start()

    def _watch_nodes(self) -> None:
        while not self.closed.wait(POLL_SECONDS):
            with suppress(RayError):
                self.nodes = connection.node_sizes()

    def place(self, needs_on: ResourcesFor) -> Placement:
        """Place a job on the current nodes.

        A job that reads local files stays on this node. It reserves no core, because a head node
        may offer none.
        """
        placement = place(needs_on, self.nodes)
        if self.external and placement.resources.local_files:
            return Placement(placement.resources, 0)
        return placement

    def admit(self, needs_on: ResourcesFor, *, until_free: bool = False) -> Placement:
        """Wait until the cluster is large enough. With `until_free`, also wait for other work.

        Only the time in which the cluster is too small counts against the limit. Meanwhile a
        pending placement group shows the demand to the autoscaler: unlike `request_resources`,
        it replaces nobody else's request, and it ends with this process.
        """
        demand, deadline = _Demand(), None
        try:
            while not self.closed.is_set():
                placement = self.place(needs_on)
                if placement.shortfall:
                    if not self.external:
                        raise self._refusal(placement)
                    deadline = deadline or time.monotonic() + self.wait
                    self._keep_waiting(placement.shortfall, deadline)
                    demand.show(placement)
                    self.closed.wait(POLL_SECONDS)
                    continue
                if deadline:
                    deadline = None
                    self._end_waiting()
                if not (until_free and self.external) or demand.show(placement).wait(POLL_SECONDS):
                    return placement
        finally:
            demand.withdraw()
            with self._lock:
                self._shortfalls.pop(threading.get_ident(), None)
        raise MixlabError("The study was stopped.")

    def _keep_waiting(self, shortfall: str, deadline: float) -> None:
        """Report the shortfall, or raise after the deadline. One timeout fails every waiter."""
        with self._lock:
            if self._gave_up is None and time.monotonic() >= deadline:
                self._gave_up = (
                    f"mixlab gave up after {self.wait:g} seconds of waiting for {shortfall}. "
                    "Add nodes, ask for less in compute.workers or compute.threads, or raise "
                    "compute.wait."
                )
            if self._gave_up:
                raise ClusterTooSmallError(self._gave_up)
            if shortfall not in self._shortfalls.values():
                self.on_wait(
                    f"mixlab is waiting for {shortfall}. "
                    f"It gives up after {self.wait:g} seconds (compute.wait)."
                )
            self._shortfalls[threading.get_ident()] = shortfall

    def _end_waiting(self) -> None:
        with self._lock:
            del self._shortfalls[threading.get_ident()]
            if not self._shortfalls:
                self.on_wait(None)

    def _refusal(self, placement: Placement) -> MixlabError:
        needs, capacity = placement.resources, capacity_of(self.nodes)
        if needs.gpu and needs.workers > capacity.gpus:
            return MixlabError(
                f"The study needs {needs.workers} GPU(s), and this machine has "
                f"{capacity.gpus:g}. Lower compute.workers, set compute.device to cpu, "
                "or name a cluster in RAY_ADDRESS."
            )
        return MixlabError(
            f"The study needs {needs.workers} workers, and this machine has {capacity.cpus:g} "
            "cores. Lower compute.workers, or name a cluster in RAY_ADDRESS."
        )


class _Demand:
    """An empty placement group that shows the autoscaler which resources are wanted."""

    def __init__(self) -> None:
        self._group: Any = None
        self._bundles: list[dict[str, float]] = []

    def show(self, placement: Placement) -> Any:
        if (bundles := placement.bundles()) != self._bundles:
            self.withdraw()
            self._group, self._bundles = ray.util.placement_group(bundles), bundles
        return self._group

    def withdraw(self) -> None:
        if self._bundles:
            ray.util.remove_placement_group(self._group)
            self._bundles = []


class NodeLostError(Exception):
    """The last node that could run a task has left. Another attempt waits for one."""


class _Mailbox:
    """A Ray actor that buffers the workers' messages until the pool fetches them."""

    def __init__(self) -> None:
        self.messages: list[Message] = []

    def put(self, message: Message) -> None:
        self.messages.append(message)

    def take(self) -> list[Message]:
        taken, self.messages = self.messages, []
        return taken


def _call_on_cpu(job: Job, send: Send) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every GPU to a task that asked for none.
    job(send)


def _call_on_gpu(job: Job, send: Send) -> None:
    job(send)


def _import_all(modules: list[str]) -> None:
    gc.disable()  # The collector's passes over new modules take a fifth of the time to import them.
    try:
        for module in modules:
            import_module(module)
    finally:
        gc.enable()


def _fresh_process() -> dict[str, str]:
    """Return variables that force a new worker process. Ray reuses one only for equal variables."""
    return {"MIXLAB_WORKER": uuid.uuid4().hex}


def _up_to(needs: Resources) -> ResourcesFor:
    """Keep the resources fixed, but reserve fewer cores than threads if the nodes are smaller."""
    return lambda capacity: needs._replace(threads=min(needs.threads, capacity.node_cpus))


class WorkerPool:
    """Runs jobs on Ray, and passes the workers' messages to `receive` on a background thread.

    If an external cluster is too small, a job waits for up to `wait` seconds, and `on_wait` is told
    why.
    """

    def __init__(
        self, scratch: Path, receive: Send, wait: float = 1800, on_wait: OnWait = lambda why: None
    ) -> None:
        self.scratch, self._closed = scratch, threading.Event()
        self.admission = Admission(wait, on_wait, self._closed)
        # On another node the mailbox would die with that node, or keep it from being scaled away.
        self._mailbox: Any = (
            ray.remote(_Mailbox)
            .options(num_cpus=0, max_restarts=-1, scheduling_strategy=connection.this_node())
            .remote()
        )
        # Ray keeps `max_calls` by function, so the two kinds of task need a function each.
        self._cpu_task: Any = ray.remote(max_calls=0, max_retries=0)(_call_on_cpu)
        self._gpu_task: Any = ray.remote(max_calls=1, max_retries=0)(_call_on_gpu)
        self._running: set[Any] = set()
        self._local_slots = threading.Semaphore(usable_cores())
        """This limits the local tasks that reserve no core, which Ray does not count."""
        threading.Thread(target=self._deliver, args=[receive], daemon=True).start()

    @property
    def capacity(self) -> Capacity:
        return capacity_of(self.admission.nodes)

    def _deliver(self, receive: Send) -> None:
        while not self._closed.wait(0.5):
            with suppress(RayError):  # Only progress can be lost here, never results.
                for message in ray.get(self._mailbox.take.remote()):
                    receive(message)

    def warm_up(self, modules: list[str], workers: int) -> None:
        """Make idle CPU workers import these modules now, while the caller is still starting."""
        for _ in range(min(workers, int(sum(node.cpus for node in self.admission.nodes)))):
            self._cpu_task.remote(lambda _: _import_all(modules), None)

    def run(self, job: Job, needs: Resources, name: str) -> None:
        """Call the job on each of its workers, and wait. An error in the job is raised here."""
        mailbox = self._mailbox

        def send(message: Message) -> None:
            mailbox.put.remote(message)

        if needs.workers > 1:
            self.run_in_group(lambda: job(send), needs, name)
        else:
            placement = self.admission.admit(_up_to(needs))
            with nullcontext() if placement.cpus else self._local_slots:
                self._run_task(job, send, placement)

    def run_in_group(self, function: Callable[[], T], needs: Resources, name: str) -> T:
        """Call the function on a process group of Ray Train workers. Return rank 0's result."""
        from mixlab.cluster import ray_train

        variables = _fresh_process() if needs.gpu else {"CUDA_VISIBLE_DEVICES": ""}
        while True:
            placement = self.admission.admit(_up_to(needs), until_free=True)
            with suppress(ray_train.NoRoomError):  # Other work came first, or a node left.
                return ray_train.fit(
                    function, placement, name, self.scratch, variables, self.admission.wait
                )

    def _run_task(self, job: Job, send: Send, placement: Placement) -> None:
        if self._closed.is_set():
            raise MixlabError("The study was stopped.")
        needs, function = placement.resources, self._cpu_task
        options: dict[str, Any] = {"num_cpus": placement.cpus}
        if needs.gpu:
            function = self._gpu_task
            options |= {"num_gpus": needs.gpu, "runtime_env": {"env_vars": _fresh_process()}}
        elif not placement.cpus:
            options["scheduling_strategy"] = connection.this_node()
        task = function.options(**options).remote(job, send)
        self._running.add(task)
        try:
            while not ray.wait([task], timeout=POLL_SECONDS)[0]:
                if not placement.fits(self.admission.nodes):  # Ray would queue it for ever.
                    ray.cancel(task, force=True)
                    raise NodeLostError("The last node that could run it left the cluster.")
            ray.get(task)
        except RayTaskError as error:
            raise error.cause from error
        finally:
            self._running.discard(task)

    def close(self) -> None:
        """Cancel single-device jobs and all waits. Ray Train's workers end with this process."""
        self._closed.set()
        for task in list(self._running):
            ray.cancel(task, force=True)
