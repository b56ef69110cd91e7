"""Choose the device, the GPU share and the CPU threads of a step that runs a model."""

from typing import TYPE_CHECKING

from mixlab.cluster.resources import Capacity, Resources
from mixlab.model.architecture import Architecture
from mixlab.steps.step import StepContext
from mixlab.train.compute import Compute

if TYPE_CHECKING:
    import torch

SMALL_MODEL = 5 * 10**6  # parameters in the blocks
SMALL_ON_GPU = 30 * 10**6
RUNS_PER_GPU = 4
GPU_THREADS = 4


def model_resources(
    model: Architecture, workers: int, compute: Compute, capacity: Capacity
) -> Resources:
    """Return the workers, threads and share of a GPU that a step on this model needs.

    The thread count never depends on what else is running, since it changes the rounding.
    """
    gpu = 0.0
    if compute.device == "cuda":  # Planning has already resolved `auto`.
        usual = RUNS_PER_GPU if model.block_weights < SMALL_ON_GPU else 1
        sharing = (compute.runs_per_gpu or usual) if workers == 1 else 1
        gpu = 1000 // sharing / 1000
        threads = min(GPU_THREADS, capacity.node_cpus // max(1, capacity.node_gpus * sharing))
    elif model.block_weights < SMALL_MODEL:
        threads = 1
    else:
        threads = min(capacity.node_cpus, int(capacity.cpus // workers))
    return Resources(workers, compute.threads or max(1, threads), gpu)


def claim_device(ctx: StepContext) -> "torch.device":
    """Set torch's thread count, record the hardware, and return the step's device."""
    import torch

    torch.set_num_threads(ctx.resources.threads)
    ctx.hardware.update(workers=ctx.resources.workers, threads=ctx.resources.threads, device="cpu")
    if not ctx.resources.gpu:
        return torch.device("cpu")
    torch.cuda.empty_cache()  # Under torchrun, this process has also run the earlier steps.
    ctx.hardware.update(device=torch.cuda.get_device_name(), gpu_share=ctx.resources.gpu)
    return torch.device("cuda", torch.cuda.current_device())
