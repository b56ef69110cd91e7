"""Does a plan's steps in this very process, with no services: alone, or under `torchrun`.

The artifacts are the same as a flow's, so a later `mixlab run` finds them cached.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import distributed

from mixlab.cluster.parallel_map import usable_cores
from mixlab.cluster.resources import Capacity, Resources, collective_timeout
from mixlab.errors import InputError
from mixlab.lineage.db.locks import lock, step_lock
from mixlab.planning.plan import DATA_KINDS, Plan
from mixlab.steps.attempt import Attempt, Send
from mixlab.steps.models.train import Train
from mixlab.steps.step import Node
from mixlab.storage.artifacts import ArtifactStore
from mixlab.train.parallel_context import ParallelContext, single_process

Observer = Callable[[Attempt], AbstractContextManager[None]]
"""Is entered around each attempt that this process takes part in."""


@contextmanager
def process_group(device: str, wait: int) -> Iterator[None]:
    """Joins the group that `torchrun` describes in the environment, if it does."""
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


def execute_plan(
    plan: Plan,
    send: Send = lambda event: None,
    observe: Observer = lambda attempt: nullcontext(),
) -> list[Node]:
    """Every member of the process group calls this. Returns the steps that this one did."""
    plan.study.compute.ranks_per_row(ParallelContext().size)
    done = []
    for data in (True, False):
        # Members may have planned at different moments, so all go through every step.
        for node in plan.nodes:
            if (
                (node.step.kind in DATA_KINDS) == data
                and plan.can_run(node)
                and _perform(plan, node, send, observe)
            ):
                done.append(node)
        plan.count_epochs()
    return done


def _needs(plan: Plan, node: Node, workers: int) -> Resources:
    cores, gpus = usable_cores(), torch.cuda.device_count()
    machines = max(1, workers // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    compute = plan.study.compute.model_copy(update={"workers": workers, "runs_per_gpu": 1})
    return node.step.resources(compute, Capacity(cores * machines, gpus * machines, cores, gpus))


def _perform(plan: Plan, node: Node, send: Send, observe: Observer) -> bool:
    """Members train together. Any other step is done by the first to take its lock."""
    group = ParallelContext()
    together = isinstance(node.step, Train) and group.size > 1
    inputs = {role: plan.artifacts[source.key] for role, source in node.inputs.items()}
    needs = _needs(plan, node, group.size if together else 1)
    ours = Attempt(
        node.step, node.key, inputs, ArtifactStore(patient=True), plan.study.compute, needs
    )
    done: list[Attempt] = []

    def run(attempt: Attempt | None) -> None:
        if attempt := group.broadcast(attempt) if together else attempt:
            done.append(attempt)
            with observe(attempt), nullcontext() if together else single_process():
                attempt(send)

    made = None
    if group.is_main or not together:
        with lock(step_lock(node.key)):
            made = ours.ensure(run, lambda note: send({"note": f"{node.label}: {note}"}))
    if not done:
        run(None)  # the leader says that there is nothing to do, and the others learn what is
    made = group.broadcast(made) if together else made
    assert made is not None
    plan.artifacts[node.key] = made
    if done:
        send(
            {"key": node.key, "status": "diverged" if made.diverged else "finished", "error": None}
        )
    return bool(done)
