"""Choose the kind of device for a study (CPU or GPU), and plan the study for that device."""

import os
import timeit
from dataclasses import replace

import numpy as np

from mixlab.cluster.hardware import find_hardware, uses_external_cluster
from mixlab.errors import InputError, UnavailableError
from mixlab.planning.device import TargetDevice
from mixlab.planning.plan import Plan, plan_on_device
from mixlab.settings import format_count
from mixlab.steps.evals.finetune import FineTune
from mixlab.steps.models.train import Train
from mixlab.study.loading import Study
from mixlab.study.schema import LARGE_MODEL

DAY = 24 * 3600
SLOWEST_CPU = 1e9  # FLOP/s. If a run takes under a day at this rate, the CPU is not measured.


def plan_study(
    study: Study, *, to_run: bool = True, local: bool = False, only_data: bool = False
) -> Plan:
    """Plan a study for the cluster's hardware, or with `local` for this machine's."""
    if not local:
        study.compute.ranks_per_row(study.compute.workers)
    plan = plan_on_device(study, _find_device(study.compute.device, local), to_run=to_run)
    if only_data:
        return plan.only_data()
    if study.compute.device != "auto" or plan.device.kind == "cuda":
        return plan
    if uses_external_cluster() and not local:
        steps = (node.step for node in plan.at_most().pending)
        sizes = (step.model.parameters for step in steps if isinstance(step, Train | FineTune))
        if (largest := max(sizes, default=0)) <= LARGE_MODEL:
            return plan
        reason = (
            f"A model of {format_count(largest)} parameters waits for a GPU on the cluster. "
            "To train it on CPUs, write `compute: {device: cpu}`."
        )
        return plan_on_device(study, TargetDevice("cuda", True, reason), to_run=to_run)
    if not (refusal := _too_slow(plan.at_most())):
        return plan
    if to_run:
        raise InputError(refusal)
    return replace(plan, device=plan.device._replace(reason=refusal))


def require_known_device(plan: Plan) -> None:
    """Raise UnavailableError if the plan has steps to run and its device is only a guess."""
    if plan.pending and not plan.device.known:
        raise UnavailableError(plan.device.reason)


def _find_device(asked: str, local: bool) -> TargetDevice:
    """Return the device that `compute.device` asks for, or for `auto` the one that is there."""
    written = f"compute.device is {asked}."
    if asked == "cpu":
        return TargetDevice("cpu", False, written)
    try:
        hardware = find_hardware(local=local)
    except UnavailableError as error:
        if asked == "cuda":
            return TargetDevice("cuda", True, written)
        return TargetDevice("cpu", False, f"Its GPUs are not known: {error}", known=False)
    if asked == "cuda":
        return TargetDevice("cuda", hardware.bf16 or not hardware.gpu, written)
    where = "The cluster" if hardware.external else "This machine"
    if hardware.gpu:
        return TargetDevice("cuda", hardware.bf16, f"{where} has a GPU.")
    return TargetDevice("cpu", False, f"{where} has no GPU.")


def _too_slow(plan: Plan) -> str | None:
    """Return an error message if a run would take over a day on this machine's CPU."""
    todo = set(plan.pending)
    costs = {
        run.name: sum(phase.flops for phase in run.phases.values() if phase.node in todo)
        for run in plan.runs
    }
    name = max(costs, key=costs.__getitem__)
    if costs[name] < DAY * SLOWEST_CPU:
        return None
    # Under torchrun each process measures only its own share of the cores.
    rate = measure_matmul_flops() * int(os.environ.get("WORLD_SIZE", "1"))
    if (days := costs[name] / rate / DAY) <= 1:
        return None
    return (
        f"This machine has no GPU, and the run '{name}' would take at least {days:,.1f} days on "
        f"its CPU ({costs[name]:.1e} FLOPs at a measured {rate / 1e9:,.0f} GFLOP/s). Name a "
        "cluster in RAY_ADDRESS, or write `compute: {device: cpu}` to train it here all the same."
    )


def measure_matmul_flops(size: int = 1024) -> float:
    """Return the best FLOP/s of a few fp32 matrix products, on all the cores that NumPy uses."""
    left, right = np.ones((2, size, size), np.float32)
    return 2 * size**3 / min(timeit.repeat(lambda: left @ right, number=1, repeat=5))
