"""Where and how a run is computed. None of this is in any key."""

from typing import Literal, Self

from pydantic import Field, model_validator

from mixlab.errors import InputError
from mixlab.settings import Count, Flag, Settings, error_at


class Compute(Settings):
    """Where and how to run. It changes no result beyond rounding, and cannot be varied."""

    workers: Count = Field(default=1, le=4096)
    """Processes that train one run together. Above 1, Ray Train starts them."""
    context_parallel: Count = Field(default=1, le=4096)
    """Workers that share each sequence, for contexts that do not fit one device. It must divide
    `workers`, which still counts all of them."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is settled before planning. It is `cuda` if there is a GPU, or if a named cluster is
    to train over 100M parameters. It refuses a run that would take this machine's CPU a day."""
    wait: Count = 1800
    """Seconds to wait for a named cluster to get the GPUs or cores that a step needs, and for a
    run's slowest worker to fetch or store its files."""
    threads: Count | None = Field(default=None, le=1024)
    """CPU threads per worker. By default one for a model under 5M parameters, so that runs go
    side by side, and otherwise a machine's cores."""
    runs_per_gpu: Count | None = Field(default=None, le=64)
    """One-worker runs that share a GPU. By default 4 for a model under 30M parameters, else 1."""
    kernel: Literal["auto", "triton", "flash", "flex", "tiled"] = "auto"
    """The attention backend. On a GPU, `auto` takes the fastest that agrees with the reference,
    but never `tiled`. `flash` takes only full attention without context parallelism."""
    sharding: Literal["auto", "ddp", "hsdp", "fsdp"] = "auto"
    """How workers hold the model: each whole, divided within each machine, or divided among all.
    `auto` divides a model of over 100M parameters on GPUs, and any whose state would fill half
    the device. It divides within machines if that is enough."""
    micro_batch: Count | None = None
    """Sequences per forward pass. By default as many as fit in memory, up to 2,048 tokens on a
    CPU and 65,536 on a GPU."""
    activation_checkpointing: Flag | None = None
    """Recompute each block in the backward pass. By default only if a pass would not fit."""
    compile: Flag | None = None
    """Compile each block. By default only for runs long enough to repay it."""
    checkpoint_every: Count = 200
    """Steps between checkpoints."""

    @model_validator(mode="after")
    def _workers_divide(self) -> Self:
        if "workers" in self.model_fields_set and self.workers % self.context_parallel:
            raise error_at(("context_parallel",), self._indivisible(self.workers))
        return self

    def ranks_per_row(self, workers: int) -> int:
        """`context_parallel`, checked against the workers that really run."""
        if workers % self.context_parallel:
            raise InputError(f"compute.context_parallel: {self._indivisible(workers)}")
        return self.context_parallel

    def _indivisible(self, workers: int) -> str:
        return (
            f"{self.context_parallel} does not divide the {workers} worker(s). Give a multiple of "
            "it as compute.workers, or as torchrun's number of processes."
        )
