"""Run the attempts of a study on Ray, and notice when Ray has died."""

import os
from functools import partial
from pathlib import Path

import psutil
from ray.exceptions import LocalRayletDiedError

from mixlab.cluster.child import Failure
from mixlab.cluster.parallel_map import ParallelMap, map_on_ray
from mixlab.cluster.pool import WorkerPool
from mixlab.cluster.resources import Capacity, Resources
from mixlab.flows.execution import Execution, Notice
from mixlab.steps.attempt import Attempt
from mixlab.steps.models.train import Train
from mixlab.steps.step import Step
from mixlab.storage.artifacts import ArtifactStore

RAY_STOPPED = (
    "Ray stopped, as it does when its machine runs out of memory. "
    "Run the study again to resume from the last checkpoints."
)


class RayRuntime:
    """Runs attempts on Ray. Create it in the process that has started or joined Ray."""

    private = False

    def __init__(self, scratch: Path, execution: Execution) -> None:
        self.execution, self.compute = execution, execution.plan.study.compute
        self.store, self.code = ArtifactStore(patient=True), execution.plan.study.code
        self.parallel_map: ParallelMap = map_on_ray
        self.pool = WorkerPool(scratch, execution.receive, self.compute.wait, execution.on_wait)
        if self.compute.workers == 1 and self.compute.device == "cpu":
            # Only such workers are reused. torch's optimizers import its compiler.
            trainings = sum(isinstance(node.step, Train) for node in execution.plan.pending)
            self.pool.warm_up(["mixlab.train.loop", "torch._dynamo"], trainings)
        children = [] if os.environ.get("RAY_ADDRESS") else psutil.Process().children()
        self._own_processes = [
            child
            for child in children
            if child.as_dict(["name"])["name"] in ("raylet", "gcs_server")
        ]

    def resources(self, step: Step, capacity: Capacity) -> Resources:
        resources = step.resources(self.compute, capacity)
        # Machines that share a folder of artifacts share the sources too.
        return resources if self.store.storage.remote else resources._replace(local_files=False)

    def admit(self, step: Step) -> Resources:
        return self.pool.admission.admit(partial(self.resources, step)).resources

    def run(self, attempt: Attempt) -> None:
        try:
            self.pool.run(attempt, attempt.resources, attempt.id)
        except Exception as error:
            self.check_ray(error)
            raise

    def check_ray(self, error: BaseException | None = None) -> None:
        """Stop the study if Ray has died, so that this is not reported as a step's failure."""
        if self._has_died(error) and not self.execution.stopping.is_set():
            self.execution.send(Notice("ray_stopped"))
            self.execution.stop(Failure("unavailable", RAY_STOPPED))

    def _has_died(self, error: BaseException | None) -> bool:
        admission = self.pool.admission  # An external cluster without nodes may still get some.
        if isinstance(error, LocalRayletDiedError) or not (admission.external or admission.nodes):
            return True
        try:
            return any(each.status() == psutil.STATUS_ZOMBIE for each in self._own_processes)
        except psutil.NoSuchProcess:
            return True
