"""Tells a Ray that has died from a step that has failed."""

import os

import psutil
from ray.exceptions import LocalRayletDiedError

from mixlab.cluster.pool import WorkerPool


class RayMonitor:
    """Make it in the process that has started or joined Ray."""

    def __init__(self, pool: WorkerPool) -> None:
        self.admission = pool.admission
        children = [] if os.environ.get("RAY_ADDRESS") else psutil.Process().children()
        self.processes = [
            child
            for child in children
            if child.as_dict(["name"])["name"] in ("raylet", "gcs_server")
        ]

    def has_stopped(self, error: BaseException | None = None) -> bool:
        """A named cluster may lose nodes and get others. One on this machine has only the one."""
        if isinstance(error, LocalRayletDiedError):
            return True
        if not self.admission.external and not self.admission.nodes:
            return True
        try:
            return any(process.status() == psutil.STATUS_ZOMBIE for process in self.processes)
        except psutil.NoSuchProcess:
            return True
