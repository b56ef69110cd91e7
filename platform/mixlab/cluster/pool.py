"""Runs functions on Ray: one-device work on reused workers, larger work under Ray Train."""

import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mixlab.cluster import connection
from mixlab.cluster.needs import Needs
from mixlab.errors import MixlabError

MAX_PER_CORE = 8

Message = dict[str, Any]
Send = Callable[[Message], None]
Job = Callable[[Send], None]


class _Mailbox:
    def __init__(self) -> None:
        self.messages: list[Message] = []

    def put(self, message: Message) -> None:
        self.messages.append(message)

    def take(self) -> list[Message]:
        taken, self.messages = self.messages, []
        return taken


def _call(job: Job, send: Send) -> None:
    job(send)


class Pool:
    """Workers' messages reach `receive`, on a thread of the pool's own."""

    def __init__(self, scratch: Path, receive: Send) -> None:
        self.scratch = scratch
        self.capacity = connection.capacity()
        self._mailbox: Any = ray.remote(_Mailbox).options(num_cpus=0, max_restarts=-1).remote()
        # Without max_calls=0, Ray would retire a worker after each task on a GPU.
        self._task: Any = ray.remote(max_calls=0, max_retries=0)(_call)
        self._running: set[Any] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._deliver, args=[receive], daemon=True).start()

    def _deliver(self, receive: Send) -> None:
        while not self._closed.wait(0.5):
            with suppress(RayError):  # progress may be lost; results never pass through here
                for message in ray.get(self._mailbox.take.remote()):
                    receive(message)
                self.capacity = connection.capacity()

    def warm_up(self, modules: list[str], workers: int) -> None:
        """Has idle workers import modules now, while the caller is still starting."""
        for _ in range(min(workers, int(self.capacity.cpus))):
            self._task.remote(lambda _: all(map(import_module, modules)), None)

    def check(self, needs: Needs) -> None:
        """Refuses work for which this machine would wait for ever."""
        if needs.workers > MAX_PER_CORE * self.capacity.cpus and connection.is_local():
            raise MixlabError(
                f"The study needs {needs.workers} workers, and this machine has "
                f"{self.capacity.cpus:g} cores. Lower compute.workers, or name a cluster in "
                "RAY_ADDRESS."
            )
        if needs.gpu and needs.workers > self.capacity.gpus and connection.is_local():
            raise MixlabError(
                f"The study needs {needs.workers} GPU(s), and this machine has "
                f"{self.capacity.gpus:g}. Lower compute.workers, set compute.device to cpu, "
                "or name a cluster in RAY_ADDRESS."
            )

    def run(self, job: Job, needs: Needs, name: str) -> None:
        """Calls the job on each of its workers and waits. Raises what the job raised."""
        mailbox, cpus = self._mailbox, needs.cpus_each(self.capacity)

        def send(message: Message) -> None:
            mailbox.put.remote(message)

        if needs.workers > 1:
            from mixlab.cluster.ray_train import fit

            fit(lambda: job(send), needs, cpus, name, self.scratch)
            return
        options: dict[str, Any] = {"num_cpus": cpus, "num_gpus": needs.gpu}
        if needs.local_files and not connection.is_alone():  # a head may offer no cores
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
            options = {"num_cpus": 0, "scheduling_strategy": here}
        task = self._task.options(**options).remote(job, send)
        self._running.add(task)
        try:
            ray.get(task)
        except RayTaskError as error:
            raise error.cause from error
        finally:
            self._running.discard(task)

    def close(self) -> None:
        """Stops one-device work at once. Ray Train's workers end with this process."""
        self._closed.set()
        for task in list(self._running):
            ray.cancel(task, force=True)
