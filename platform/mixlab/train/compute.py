"""The `compute` settings, which say where and how a run is computed. They are in no key."""

from typing import Literal, Self

from pydantic import Field, model_validator

from mixlab.errors import InputError
from mixlab.settings import Count, Flag, Settings, error_at


class Compute(Settings):
    """These settings say where and how to run. They change no result beyond rounding, and they
    cannot be varied."""

    workers: Count = Field(default=1, le=4096)
    """The number of processes that train one run together. Above 1, Ray Train starts them."""
    context_parallel: Count = Field(default=1, le=4096)
    """The number of workers that share each sequence, for contexts that do not fit one device. It
    must divide `workers`, which still counts all of them."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The kind of device. `auto` becomes `cuda` if there is a GPU, or if a named cluster is to
    train over 100M parameters. It refuses a run that would take this machine's CPU over a day."""
    wait: Count = 1800
    """How many seconds to wait for a named cluster to get the GPUs or cores that a step needs, and
    for a run's slowest worker to fetch or store its files."""
    threads: Count | None = Field(default=None, le=1024)
    """The CPU threads of each worker. By default a model under 5M parameters gets one, so that runs
    go side by side, and a larger model gets all of a machine's cores."""
    runs_per_gpu: Count | None = Field(default=None, le=64)
    """How many one-worker runs share a GPU. The default is 4 for a model under 30M parameters, and
    1 for a larger model."""
    kernel: Literal["auto", "triton", "flash", "flex", "tiled"] = "auto"
    """The attention backend. On a GPU, `auto` takes the fastest that agrees with the reference,
    but never `tiled`. `flash` takes only full attention without context parallelism."""
    sharding: Literal["auto", "ddp", "hsdp", "fsdp"] = "auto"
    """How workers hold the model. With `ddp` each holds all of it, `hsdp` divides it within each
    machine, and `fsdp` divides it among all workers. `auto` divides a model of over 100M parameters
    on GPUs, and any model whose state would fill half the device. It divides within machines if
    that is enough."""
    micro_batch: Count | None = None
    """The number of sequences in a forward pass. By default it is as many as fit in memory, up to
    2,048 tokens on a CPU and 65,536 on a GPU."""
    activation_checkpointing: Flag | None = None
    """Whether each block is recomputed in the backward pass. By default it is recomputed only if a
    pass would not fit in memory otherwise."""
    compile: Flag | None = None
    """Whether each block is compiled. By default only runs that are long enough to gain by it are
    compiled."""
    checkpoint_every: Count = 200
    """Steps between checkpoints."""

    @model_validator(mode="after")
    def _workers_divide(self) -> Self:
        if "workers" in self.model_fields_set and self.workers % self.context_parallel:
            raise error_at(("context_parallel",), self._indivisible(self.workers))
        return self

    def ranks_per_row(self, workers: int) -> int:
        """Return `context_parallel`, after checking it against the workers that really run."""
        if workers % self.context_parallel:
            raise InputError(f"compute.context_parallel: {self._indivisible(workers)}")
        return self.context_parallel

    def _indivisible(self, workers: int) -> str:
        return (
            f"{self.context_parallel} does not divide the {workers} worker(s). Give a multiple of "
            "it as compute.workers, or as torchrun's number of processes."
        )
