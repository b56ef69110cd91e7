"""The checks of `mixlab doctor --gpu`, on this machine's GPUs or on those of a Ray cluster."""

from collections.abc import Callable
from functools import partial

import torch

from mixlab.cluster.call import call_on_workers
from mixlab.cluster.hardware import find_hardware
from mixlab.diagnostics.stages import STAGES, Check, run_stage
from mixlab.diagnostics.workers import check_workers
from mixlab.errors import MixlabError

_NO_GPU = "Name a cluster that has GPUs in RAY_ADDRESS, or add --rehearse to use the CPU."
_CLUSTER = "Check the cluster with `mixlab doctor`, and that it has a free GPU for each worker."


def _on_worker(kind: str) -> tuple[list[Check], int]:
    """Return the checks of this worker's device, and the number of GPUs in its cluster."""
    import ray

    checks = [check for name in STAGES for check in run_stage(name, kind)]
    return checks, int(ray.cluster_resources().get("GPU", 0))


def run_gpu_checks(
    workers: int | None, *, rehearse: bool, say: Callable[[str], None]
) -> list[Check]:
    """Check one device and then `workers` together: by default all GPUs, or 1 in a rehearsal."""
    kind, checks = "cpu" if rehearse else "cuda", list[Check]()
    try:
        hardware = find_hardware()
        if not (hardware.gpu or rehearse):
            where = "The cluster" if hardware.external else "This machine"
            return [Check("gpu", False, f"{where} has no GPU, so none was checked.", _NO_GPU)]
        if hardware.external:
            say("Checking one device of the cluster, which takes up to a quarter of an hour.")
            checks, gpus = call_on_workers(partial(_on_worker, kind), 1, gpu=not rehearse, say=say)
        else:
            for name in STAGES:
                say(f"Checking {name} on {kind}.")
                checks += run_stage(name, kind)
            gpus = torch.cuda.device_count()
        if (workers := workers or (1 if rehearse else gpus)) < 2:
            return [*checks, Check("all-reduce", True, "not timed, since there is one worker")]
        say(f"Checking {workers} workers together.")
        checks += call_on_workers(partial(check_workers, kind), workers, gpu=not rehearse, say=say)
    except MixlabError as error:
        checks.append(Check("workers", False, str(error), _CLUSTER))
    return checks
