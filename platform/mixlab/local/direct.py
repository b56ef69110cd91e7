"""Does a plan's steps in this very process, with no services: alone, or under `torchrun`.

The artifacts are the same as a flow's, so a later `mixlab run` finds them cached.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import distributed

from mixlab.cluster.needs import Capacity, Needs, collective_timeout
from mixlab.cluster.spread import usable_cores
from mixlab.errors import InputError
from mixlab.lineage.db.locks import holding, step_lock
from mixlab.planning.plan import DATA_KINDS, Plan
from mixlab.steps.attempt import Attempt, Send
from mixlab.steps.models.train import Train
from mixlab.steps.step import Node
from mixlab.storage.artifacts import Artifacts
from mixlab.train.group import Group, alone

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


def perform_plan(
    plan: Plan,
    send: Send = lambda event: None,
    observe: Observer = lambda attempt: nullcontext(),
) -> list[Node]:
    """Every member of the process group calls this. Returns the steps that this one did."""
    plan.study.compute.ranks_per_row(Group().size)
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


def _needs(plan: Plan, node: Node, workers: int) -> Needs:
    cores, gpus = usable_cores(), torch.cuda.device_count()
    machines = max(1, workers // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    compute = plan.study.compute.model_copy(update={"workers": workers, "runs_per_gpu": 1})
    return node.step.needs(compute, Capacity(cores * machines, gpus * machines, cores, gpus))


def _perform(plan: Plan, node: Node, send: Send, observe: Observer) -> bool:
    """Members train together. Any other step is done by the first to take its lock."""
    group = Group()
    together = isinstance(node.step, Train) and group.size > 1
    inputs = {role: plan.artifacts[source.key] for role, source in node.inputs.items()}
    needs = _needs(plan, node, group.size if together else 1)
    ours = Attempt(node.step, node.key, inputs, Artifacts(patient=True), plan.study.compute, needs)
    done: list[Attempt] = []

    def run(attempt: Attempt | None) -> None:
        if attempt := group.from_leader(attempt) if together else attempt:
            done.append(attempt)
            with observe(attempt), nullcontext() if together else alone():
                attempt(send)

    made = None
    if group.leads or not together:
        with holding(step_lock(node.key)):
            made = ours.ensure(run, lambda note: send({"note": f"{node.label}: {note}"}))
    if not done:
        run(None)  # the leader says that there is nothing to do, and the others learn what is
    made = group.from_leader(made) if together else made
    assert made is not None
    plan.artifacts[node.key] = made
    if done:
        send(
            {"key": node.key, "status": "diverged" if made.diverged else "finished", "error": None}
        )
    return bool(done)
