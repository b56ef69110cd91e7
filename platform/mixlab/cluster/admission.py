"""Make jobs wait until the cluster is large enough, and fail them if it stays too small."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from mixlab.cluster import connection
from mixlab.cluster.hardware import uses_external_cluster
from mixlab.cluster.placement import Placement, ResourcesFor, capacity_of, place
from mixlab.errors import MixlabError

POLL_SECONDS = 0.5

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
        return (
            Placement(placement.resources, 0)
            if self.external and placement.resources.local_files
            else placement
        )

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
