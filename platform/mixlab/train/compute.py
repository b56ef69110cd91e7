"""Where and how a run is computed. None of this is in any key."""

from typing import Literal

from pydantic import Field

from mixlab.settings import Count, Flag, Settings


class Compute(Settings):
    """Where and how to run. It changes no result beyond rounding, and cannot be varied."""

    workers: Count = Field(default=1, le=4096)
    """Processes that train one run together. Above 1, Ray Train starts them."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is settled before planning. It is `cuda` if there is a GPU, or if a named cluster is
    to train over 100M parameters. It refuses a run that would take this machine's CPU a day."""
    wait: Count = 1800
    """Seconds to wait for a named cluster to get the GPUs or cores that a step needs, and for a
    run's slowest worker to start."""
    threads: Count | None = Field(default=None, le=1024)
    """CPU threads per worker. By default one for a model under 5M parameters, so that runs go
    side by side, and otherwise a machine's cores."""
    runs_per_gpu: Count | None = Field(default=None, le=64)
    """One-worker runs that share a GPU. By default 4 for a model under 30M parameters, else 1."""
    kernel: Literal["auto", "triton", "flex", "tiled"] = "auto"
    """The attention backend. On a GPU, `auto` takes the fastest that agrees with the reference."""
    sharding: Literal["auto", "ddp", "fsdp"] = "auto"
    """How workers hold the model. `auto` is `ddp`, unless its state would fill half the device."""
    micro_batch: Count | None = None
    """Sequences per forward pass. By default as many as fit in memory, up to 2,048 tokens on a
    CPU and 65,536 on a GPU."""
    activation_checkpointing: Flag | None = None
    """Recompute each block in the backward pass. By default only if a pass would not fit."""
    compile: Flag | None = None
    """Compile each block. By default only for runs long enough to repay it."""
    checkpoint_every: Count = 200
    """Steps between checkpoints."""
