"""Plan a study, and add the estimates of its cost that this home's earlier runs allow."""

from typing import Any

from mixlab.errors import InputError, MixlabError
from mixlab.lineage.overview.timings import read_timings
from mixlab.planning.cost.estimate import estimate_cost, find_gpu
from mixlab.planning.device import TargetDevice
from mixlab.planning.plan import plan_on_device
from mixlab.planning.planner import plan_study
from mixlab.study.loading import Study


def plan_with_estimates(study: Study, gpu_name: str | None = None) -> dict[str, Any]:
    """Return the document of `mixlab plan --json`. With a GPU's name, the plan is for that GPU."""
    gpu = None if gpu_name is None else find_gpu(gpu_name)
    if gpu is None:
        plan = plan_study(study, to_run=False)
    elif study.compute.device == "cpu":
        raise InputError("--gpu names a GPU, and compute.device is cpu. Remove one of the two.")
    else:
        study.compute.ranks_per_row(study.compute.workers)
        device = TargetDevice("cuda", True, f"--gpu names the {gpu.name}.")
        plan = plan_on_device(study, device, to_run=False)
    described, kinds = plan.to_dict(), {node.step.kind for node in plan.at_most().pending}
    try:
        timings = read_timings(kinds | {"train"}) if kinds else []
    except MixlabError as error:  # A plan needs no database.
        timings = []
        described["notes"].append(f"Earlier runs could not be read. {error}")
    described["cost"] |= estimate_cost(plan, timings, gpu)._asdict()
    return described
