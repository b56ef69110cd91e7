"""The training loop. One process or many, on any device, run this same code."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mixlab.data.batches import Batches
from mixlab.model.architecture import Architecture
from mixlab.model.decoder import Decoder
from mixlab.train.checkpoints import Checkpoints, step_of
from mixlab.train.curve import Row, read_curve, write_curve
from mixlab.train.gradients import Gradients
from mixlab.train.group import Group
from mixlab.train.recipe import Compute, Recipe
from mixlab.train.state import load_state, save_state

MICRO_BATCH_TOKENS = 4096


@dataclass
class Trained:
    """A run so far."""

    precision: str
    curve: list[Row] = field(default_factory=list)
    checkpoint: Path | None = None
    """The last good one. The leader alone knows it."""
    resumed_from: int | None = None
    diverged: str | None = None
    """How the run diverged, if it did."""
    notes: list[str] = field(default_factory=list)

    @property
    def saved_steps(self) -> int:
        return step_of(self.checkpoint) if self.checkpoint else 0


def resolve_precision(recipe: Recipe, device: torch.device) -> str:
    if recipe.precision != "auto":
        return recipe.precision
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if native else "fp32"


def train(
    architecture: Architecture,
    recipe: Recipe,
    batches: Batches,
    *,
    seed: int,
    folder: Path,
    device: torch.device,
    compute: Compute,
    on_step: Callable[[Trained], None] = lambda run: None,
) -> Trained:
    """Trains to the end, going on from the newest whole checkpoint in `folder`.

    If torch's process group is up, every member calls this, and they train data-parallel.
    """
    group, checkpoints = Group(), Checkpoints(folder)
    run = Trained(resolve_precision(recipe, device))
    model = Decoder.new(architecture, seed, device)
    optimizer = _optimizer(model, recipe)
    run.checkpoint, run.notes = group.from_leader(
        checkpoints.newest_whole() if group.leads else (None, [])
    )
    if run.checkpoint:
        load_state(model, optimizer, run.checkpoint)
        run.curve, run.resumed_from = read_curve(run.checkpoint), step_of(run.checkpoint)
    gradients = Gradients(
        model,
        sources=len(batches.quotas),
        eos=batches.eos,
        micro_batch=compute.micro_batch or max(1, MICRO_BATCH_TOKENS // batches.context),
        bf16=run.precision == "bf16",
    )

    for step in range(run.resumed_from or 0, batches.steps):
        row = _step(step, batches, gradients, optimizer, recipe)
        run.curve.append(row)
        last = step + 1 == batches.steps
        saving = last or (step + 1) % compute.checkpoint_every == 0
        run.diverged = _divergence(run.curve, model, last=last, saving=saving)
        if run.diverged:
            break
        if saving and group.leads:
            with checkpoints.writing(step + 1) as partial:
                save_state(model, optimizer, partial)
                write_curve(run.curve, partial)
            run.checkpoint = checkpoints.saved()[-1]
        on_step(run)
    return run


def _optimizer(model: Decoder, recipe: Recipe) -> torch.optim.Optimizer:
    matrices = {weight for weight in model.blocks.parameters() if weight.ndim > 1}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p in matrices]},
        {"params": [p for p in model.parameters() if p not in matrices], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(
        groups, betas=(0.9, 0.95), weight_decay=recipe.weight_decay, fused=True
    )


def _step(
    step: int,
    batches: Batches,
    gradients: Gradients,
    optimizer: torch.optim.Optimizer,
    recipe: Recipe,
) -> Row:
    began = time.perf_counter()
    totals = gradients.accumulate(batches.at(step))
    norm = torch.nn.utils.clip_grad_norm_(gradients.model.parameters(), recipe.clip or math.inf)
    rate = recipe.rate(step, batches.steps)
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.step()
    optimizer.zero_grad()
    losses, counts = totals.tolist()
    return {
        "step": step,
        "tokens": (step + 1) * batches.size * batches.context,
        "loss": sum(losses) / sum(counts),
        **{f"loss/{source}": losses[source] / n for source, n in enumerate(counts) if n},
        "lr": rate,
        "grad_norm": float(norm),
        "tokens_per_second": sum(counts) / (time.perf_counter() - began),
    }


def _divergence(curve: list[Row], model: Decoder, *, last: bool, saving: bool) -> str | None:
    """Every worker holds the same numbers, so all come to the same answer."""
    row = curve[-1]
    for name, words in (("loss", "loss"), ("grad_norm", "gradient norm")):
        if not math.isfinite(row[name]):
            return f"the {words} was {row[name]} at step {row['step']}"
    if saving and not all(weight.isfinite().all() for weight in model.parameters()):
        return f"the weights were no longer finite after step {row['step']}"
    guessing = max(curve[0]["loss"], math.log(model.architecture.vocab_size))
    if last and row["loss"] > 2 * guessing:
        return f"the last loss, {row['loss']:.3g}, is over twice an untrained model's"
    return None
