"""The training loop. One process or many, on any device, run this same code."""

import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from mixlab.data.batches import BatchSource
from mixlab.errors import MixlabError
from mixlab.kernels.choice import Heads, choose_backend
from mixlab.model.architecture import Architecture
from mixlab.model.precision import resolve_precision
from mixlab.train import meters
from mixlab.train.checkpoints import Checkpoint, Checkpoints
from mixlab.train.compute import Compute
from mixlab.train.curve import Row
from mixlab.train.group import Group
from mixlab.train.learner import Learner, Prepared, Stepped, build_model
from mixlab.train.recipe import Recipe
from mixlab.train.state import Parent, Saver, restore
from mixlab.train.strategy import Device, choose_strategy


@dataclass
class Trained:
    """A run so far."""

    precision: str
    setup: dict[str, Any]
    """How it is computed: the strategy, the attention kernel and the device's peak rate."""
    curve: list[Row] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    """The last good one."""
    resumed_from: int | None = None
    diverged: str | None = None
    """How the run diverged, if it did."""
    notes: list[str] = field(default_factory=list)

    @property
    def saved_steps(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def _described(device: torch.device, gpu_share: float) -> Device:
    threads = torch.get_num_threads()
    if device.type == "cuda":
        return Device("cuda", torch.cuda.get_device_properties(device).total_memory, gpu_share, 1)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Device("cpu", memory, min(1, threads / (os.cpu_count() or 1)), threads)


def set_up(
    architecture: Architecture,
    recipe: Recipe,
    compute: Compute,
    device: torch.device,
    *,
    seed: int,
    steps: int,
    gpu_share: float = 1,
) -> tuple[Learner, Trained]:
    native = resolve_precision("auto", device) == "bf16"
    recipe = recipe.on_device(gpu=device.type == "cuda", bf16=native)
    group, precision = Group(), recipe.precision
    bf16 = precision == "bf16"
    dtype = torch.bfloat16 if bf16 else torch.float32
    sizes = {"workers": group.size, "batch": recipe.batch, "steps": steps}
    room = _described(device, gpu_share)
    strategy = group.from_leader(choose_strategy(architecture, compute, room, **sizes, bf16=bf16))
    heads = Heads(device, dtype, architecture.heads, architecture.kv_heads, architecture.head_dim)
    kernel = choose_backend(compute.kernel, heads)
    peak = meters.peak_flops(meters.device_name(device), device, dtype)
    meters.reset_peak_memory(device)
    model = build_model(architecture, seed, device, strategy)
    model.kernel = compute.kernel
    setup = {**strategy._asdict(), "kernel": kernel._asdict(), "peak": peak._asdict()}
    return Learner(model, recipe, strategy, bf16=bf16), Trained(precision, setup)


def train(
    architecture: Architecture,
    recipe: Recipe,
    batches: BatchSource,
    *,
    seed: int,
    checkpoints: Checkpoints,
    device: torch.device,
    compute: Compute,
    gpu_share: float = 1,
    parent: Parent | None = None,
    on_step: Callable[[Trained], None] = lambda run: None,
) -> Trained:
    """Trains to the end, going on from the newest whole checkpoint.

    A later phase goes on with its parent's curve and its count of steps.
    If torch's process group is up, every member calls this, and they train data-parallel.
    """
    learner, run = set_up(
        architecture, recipe, compute, device, seed=seed, steps=batches.steps, gpu_share=gpu_share
    )
    run.checkpoint, run.curve, run.notes = restore(learner, checkpoints, parent, batches.first)
    run.resumed_from = run.checkpoint.step if run.checkpoint else None
    last_rate = run.curve[batches.first - 1]["lr"] if batches.first else 0

    def prepare(step: int) -> Prepared:
        return learner.prepare(batches.at(step), len(batches.counts), batches.eos, f"{seed}/{step}")

    with Saver(learner, checkpoints) as saver:
        clock = time.perf_counter()
        for prepared in _ahead(prepare, len(run.curve), batches.end):
            step = len(run.curve)
            rate = recipe.rate(step - batches.first, batches.steps, last_rate)
            stepped = learner.update(_gradient(learner, run, prepare, prepared), rate)
            clock, seconds = (now := time.perf_counter()), now - clock
            run.curve.append(_row(run, prepared, stepped, rate, seconds, device, batches.first))

            last = step + 1 == batches.end
            saving = last or (step + 1) % compute.checkpoint_every == 0
            saving |= step + 1 in checkpoints.kept
            run.diverged = _divergence(run.curve, learner, last=last, saving=saving)
            if run.diverged:
                break
            run.checkpoint = saver.publish(block=saving) or run.checkpoint
            if saving:
                saver.begin(run.curve)
            on_step(run)
        run.checkpoint = saver.publish(block=True) or run.checkpoint
    return run


def _ahead(prepare: Callable[[int], Prepared], first: int, end: int) -> Iterator[Prepared]:
    """Each step's batch, made on another thread during the step before."""
    with ThreadPoolExecutor(1) as thread:
        ready = None
        for step in range(first, end):
            coming = thread.submit(prepare, step)
            if ready:
                yield ready.result()
            ready = coming
        if ready:
            yield ready.result()


def _gradient(
    learner: Learner, run: Trained, prepare: Callable[[int], Prepared], prepared: Prepared
) -> torch.Tensor:
    """Halves the micro-batch if it does not fit after all. In a group, the others would hang."""
    while True:
        if len(prepared.passes[0].targets) > learner.micro_batch:
            prepared = prepare(len(run.curve))
        try:
            return learner.accumulate(prepared)
        except torch.OutOfMemoryError:
            tried = len(prepared.passes[0].targets)
            if tried == 1 or learner.group.size > 1:
                raise MixlabError(
                    f"The device ran out of memory at {tried} sequence(s) per pass. Lower "
                    "compute.micro_batch, or set compute.activation_checkpointing to true."
                ) from None
        learner.model.zero_grad()
        learner.micro_batch = run.setup["micro_batch"] = tried // 2


def _row(
    run: Trained,
    prepared: Prepared,
    stepped: Stepped,
    rate: float,
    seconds: float,
    device: torch.device,
    first: int,
) -> Row:
    counts, tokens = prepared.counts, prepared.tokens
    loss = sum(stepped.losses) / max(1, sum(counts))
    return {
        "step": len(run.curve),
        "tokens": tokens + (run.curve[-1]["tokens"] if run.curve else 0),
        "loss": loss,
        **{f"loss/{source}": stepped.losses[source] / n for source, n in enumerate(counts) if n},
        "spike": int(meters.is_spike(loss, run.curve, first)),
        "lr": rate,
        "grad_norm": stepped.grad_norm,
        "tokens_per_second": tokens / seconds,
        "utilisation": prepared.flops / seconds / run.setup["peak"]["flops"],
        "peak_memory": meters.peak_memory(device),
    }


def _divergence(curve: list[Row], learner: Learner, *, last: bool, saving: bool) -> str | None:
    """Every worker holds the same numbers, so all come to the same answer."""
    row = curve[-1]
    for name, words in (("loss", "loss"), ("grad_norm", "gradient norm")):
        if not math.isfinite(row[name]):
            return f"the {words} was {row[name]} at step {row['step']}"
    if saving and not learner.weights_are_finite():
        return f"the weights were no longer finite after step {row['step']}"
    guessing = max(curve[0]["loss"], math.log(learner.model.architecture.vocab_size))
    if last and row["loss"] > 2 * guessing:
        return f"the last loss, {row['loss']:.3g}, is over twice an untrained model's"
    return None
