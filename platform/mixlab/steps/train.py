"""Trains one model. Sources are known here by number, so that their names stay out of the key."""

import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, ClassVar

from mixlab.cluster.needs import Capacity, Needs
from mixlab.model.architecture import Architecture
from mixlab.steps.device import claim_device, model_needs
from mixlab.steps.step import Step, Work
from mixlab.store.artifacts import Opened, Product
from mixlab.train.compute import Compute
from mixlab.train.curve import write_curve
from mixlab.train.recipe import Recipe

if TYPE_CHECKING:
    from mixlab.data.batches import Batches
    from mixlab.train.loop import Trained


def tokens_role(source: int) -> str:
    return f"tokens/{source}"


def last_checkpoint(artifact: Opened) -> Path | None:
    """A finished run's final state, or a diverged run's last good one."""
    name = artifact.facts["checkpoint"]
    return artifact.folder / name if name else None


def is_of_the_model(file: str) -> bool:
    """Whether loading the model takes this file of a training's output."""
    return not file.rpartition("/")[2].startswith("optimizer")


class Train(Step):
    kind: ClassVar[str] = "train"

    model: Architecture
    recipe: Recipe = Recipe()
    quotas: tuple[int, ...]
    """Sequences from each source."""
    seed: int

    @property
    def steps(self) -> int:
        return sum(self.quotas) // self.recipe.batch

    @property
    def tokens(self) -> int:
        return sum(self.quotas) * self.model.context

    @property
    def flops(self) -> float:
        return self.tokens * self.model.flops_per_token

    def needs(self, compute: Compute, capacity: Capacity) -> Needs:
        return model_needs(self.model, compute.workers, compute, capacity)

    def batches(self, inputs: Mapping[str, Opened]) -> "Batches":
        from mixlab.data.batches import Batches
        from mixlab.data.shards import Shards

        shards = [Shards(inputs[tokens_role(i)].folder) for i in range(len(self.quotas))]
        return Batches(shards, self.quotas, self.model.context, self.recipe.batch, self.seed)

    def run(self, work: Work) -> Product | None:
        from mixlab.train.group import Group
        from mixlab.train.loop import train

        leads = Group().leads
        run = train(
            self.model,
            self.recipe,
            self.batches(work.inputs),
            seed=self.seed,
            checkpoints=work.checkpoints,
            device=claim_device(work),
            compute=work.compute,
            gpu_share=work.needs.gpu,
            on_step=_Progress(work) if leads else lambda run: None,
        )
        if not leads:
            return None
        write_curve(run.curve, work.folder)
        kept = None
        if run.checkpoint:
            kept = f"checkpoints/step-{run.checkpoint.step:06d}"
            (work.folder / kept).mkdir(parents=True)
            with work.checkpoints.reading(run.checkpoint) as saved:
                for file in run.checkpoint.files:
                    (work.folder / kept / file).hardlink_to(saved / file)
        facts = {
            "checkpoint": kept,
            "steps": len(run.curve),
            "precision": run.precision,
            "resumed_from": run.resumed_from,
            "tokens_per_second": round(median(row["tokens_per_second"] for row in run.curve)),
            "utilisation": round(median(row["utilisation"] for row in run.curve), 3),
            "peak_memory": max(row["peak_memory"] for row in run.curve),
            **run.setup,
        }
        if spikes := [str(row["step"]) for row in run.curve if row["spike"]]:
            more = f" and {len(spikes) - 5} more" if len(spikes) > 5 else ""
            run.notes.append(f"The loss spiked at step {', '.join(spikes[:5])}{more}.")
        for name, reason in run.setup["kernel"]["failures"].items():
            run.notes.append(
                f"The {name} attention kernel failed its check and was not used: {reason}"
            )
        return Product(facts=facts, notes=run.notes, diverged=run.diverged)


class _Progress:
    """Reports about once a second, and sends the curve as far as a checkpoint has fixed it."""

    def __init__(self, work: Work) -> None:
        self.send = work.send
        self.sent_steps = 0
        self.due = 0.0

    def __call__(self, run: "Trained") -> None:
        if not self.due and run.resumed_from is not None:
            for note in run.notes or [f"Resumed from step {run.resumed_from}."]:
                self.send({"note": note})
        if run.saved_steps > self.sent_steps:
            self.send({"curve": run.curve[self.sent_steps : run.saved_steps]})
            self.sent_steps = run.saved_steps
        if time.monotonic() >= self.due:
            self.send({"progress": run.curve[-1]})
            self.due = time.monotonic() + 1
