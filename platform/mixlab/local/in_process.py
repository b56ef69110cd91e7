"""Run a plan's steps in order in this process, alone or as one rank of `torchrun`.

The artifacts are the same as those of the Prefect flow, so a later `mixlab run` finds them cached.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import distributed

from mixlab.cluster.parallel_map import usable_cores
from mixlab.cluster.resources import Capacity, Resources, collective_timeout
from mixlab.errors import InputError
from mixlab.local.executor import InProcessRuntime, Observer, input_artifacts, run_step
from mixlab.planning.plan import Plan
from mixlab.steps.attempt import Attempt, Send
from mixlab.steps.models.train import Train
from mixlab.steps.step import Node, Step
from mixlab.storage.artifacts import Artifact, ArtifactStore
from mixlab.train.parallel_context import ParallelContext, single_process


@contextmanager
def process_group(device: str, wait: int) -> Iterator[None]:
    """Join the process group that `torchrun` describes in the environment, if there is one."""
    gpu = device != "cpu" and torch.cuda.is_available()
    if device == "cuda" and not gpu:
        raise InputError("compute.device is cuda, and this machine has no GPU. Set it to cpu.")
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    if gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if gpu else "gloo", timeout=collective_timeout(wait))
    yield
    distributed.destroy_process_group()


class _RankRuntime(InProcessRuntime):
    """All ranks train together. Any other step is run by the first rank that takes its lock."""

    def __init__(self, plan: Plan, send: Send) -> None:
        super().__init__(ArtifactStore(patient=True), plan.study.compute, send)
        self.ranks = ParallelContext()
        self.keys_run: set[str] = set()

    def is_collective(self, step: Step) -> bool:
        return isinstance(step, Train) and self.ranks.size > 1

    def admit(self, step: Step) -> Resources:
        workers = self.ranks.size if self.is_collective(step) else 1
        cores, gpus = usable_cores(), torch.cuda.device_count()
        machines = max(1, workers // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        compute = self.compute.model_copy(update={"workers": workers, "runs_per_gpu": 1})
        return step.resources(compute, Capacity(cores * machines, gpus * machines, cores, gpus))

    def run(self, attempt: Attempt) -> None:
        self.keys_run.add(attempt.key)
        if self.is_collective(attempt.step):
            self.ranks.broadcast(attempt)(self.send)
        else:
            with single_process():
                attempt(self.send)

    def follow_main_rank(self) -> Artifact:
        """Take part in the main rank's attempt, if it makes one, and return the step's output."""
        while isinstance(message := self.ranks.broadcast(cast(object, None)), Attempt):
            message(self.send)
        return cast(Artifact, message)


def execute_plan(
    plan: Plan,
    send: Send = lambda event: None,
    observer: Observer | None = None,
    cached: Collection[str] = (),
) -> list[Node]:
    """Run the plan's steps, and return those that this process computed. Every rank calls this.

    The data steps come first, so that epochs are counted exactly before any training. The store is
    checked for each step's output, unless its key is in `cached`, which all ranks must agree on.
    """
    runtime, observer = _RankRuntime(plan, send), observer or Observer()
    plan.study.compute.ranks_per_row(runtime.ranks.size)
    for is_data in (True, False):
        for node in plan.nodes:
            if node.step.is_data != is_data or node.key in cached or not plan.can_run(node):
                continue
            if runtime.is_collective(node.step) and not runtime.ranks.is_main:
                artifact = runtime.follow_main_rank()
            else:
                artifact = run_step(node, input_artifacts(node, plan.artifacts), runtime, observer)
                if runtime.is_collective(node.step):
                    runtime.ranks.broadcast(artifact)
            plan.artifacts[node.key] = artifact
        plan.count_epochs()
    computed = [node for node in plan.nodes if node.key in runtime.keys_run]
    return sorted(computed, key=lambda node: not node.step.is_data)
