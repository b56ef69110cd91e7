"""Run functions on Ray: single-device work as tasks, and distributed work under Ray Train.

CPU work goes to warm, reused processes. GPU work gets a process of its own, because CUDA reads
CUDA_VISIBLE_DEVICES only once and holds memory on the card until the process ends.
"""

import os
import threading
import uuid
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from mixlab.cluster import connection
from mixlab.cluster.admission import POLL_SECONDS, Admission, OnWait
from mixlab.cluster.parallel_map import usable_cores
from mixlab.cluster.placement import Placement, ResourcesFor, capacity_of
from mixlab.cluster.resources import Capacity, Resources
from mixlab.errors import MixlabError

T = TypeVar("T")
Message = dict[str, Any]
Send = Callable[[Message], None]
Job = Callable[[Send], None]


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
            self._cpu_task.remote(lambda _: all(map(import_module, modules)), None)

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
