"""Trains one model. Sources are known here by number, so that their names stay out of the key."""

import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, ClassVar

from mixlab.cluster.needs import Capacity, Needs
from mixlab.data.batches import Batches
from mixlab.data.packed import Packed
from mixlab.errors import MixlabError
from mixlab.model.architecture import Architecture
from mixlab.settings import Settings
from mixlab.steps.device import claim_device, model_needs
from mixlab.steps.pack import open_packed
from mixlab.steps.step import Step, Work
from mixlab.store.artifacts import Product, Stored
from mixlab.train.checkpoints import Checkpoint
from mixlab.train.compute import Compute
from mixlab.train.curve import write_curve
from mixlab.train.recipe import Recipe

if TYPE_CHECKING:
    from mixlab.train.loop import Trained


def checkpoint_folder(step: int) -> str:
    return f"checkpoints/step-{step:06d}"


@contextmanager
def opened_checkpoint(
    trained: Stored, step: int | None = None, *, optimizer: bool = False
) -> Iterator[Path]:
    """By default a finished run's final state, or a diverged run's last good one."""
    if (name := trained.facts["checkpoint"] if step is None else checkpoint_folder(step)) is None:
        raise MixlabError("The run diverged before its first checkpoint.")
    files = (f for f in trained.files if f.startswith(f"{name}/"))
    with trained.only(f for f in files if optimizer or "/optimizer" not in f).opened() as folder:
        if "base" not in trained.facts:
            yield folder / name
            return
        kind, key, at = trained.facts["base"]
        if (base := trained.store.find(kind, key)) is None:
            raise MixlabError(
                "The model under this adapter is gone. Run its study to make it again."
            )
        with (
            opened_checkpoint(Stored(trained.store, base), at) as frozen,
            tempfile.TemporaryDirectory(prefix="mixlab-") as both,
        ):
            for file in (*frozen.glob("model*.safetensors"), *(folder / name).iterdir()):
                Path(both, file.name).symlink_to(file.absolute())
            yield Path(both)


def base_of(model: Architecture, parent: Stored | None, step: int | None = None) -> dict[str, Any]:
    """Only an adapter is stored, with this fact to say which checkpoint it belongs to."""
    if not (model.adapter and parent):
        return {}
    return {"base": parent.facts.get("base", [*parent.artifact.location.split("/")[:2], step])}


class Before(Settings):
    """What a phase's ancestors did."""

    steps: int = 0
    read: tuple[int, ...] = ()
    """Tokens of each source, after which this phase goes on."""
    rate: float = 0
    """The last learning rate."""
    same_optimizer: bool = False


class Train(Step):
    kind: ClassVar[str] = "train"

    model: Architecture
    recipe: Recipe = Recipe()
    quotas: tuple[int, ...]
    """Full sequences from each source. A later phase has its ancestors' sources first."""
    seed: int
    """Of the data's order, and of the first weights unless `init` is given."""
    init: int | None = None
    before: Before = Before()
    snapshots: tuple[int, ...] = ()
    """Steps after which the weights are kept, to be scored."""
    opening: int | None = None
    """The token before each document, if it is not EOS."""

    @property
    def steps(self) -> int:
        return sum(self.quotas) // self.recipe.batch

    @property
    def end(self) -> int:
        return self.before.steps + self.steps

    @property
    def tokens(self) -> int:
        return sum(self.quotas) * self.model.context

    @property
    def flops(self) -> float:
        return self.tokens * self.model.flops_per_token

    def needs(self, compute: Compute, capacity: Capacity) -> Needs:
        return model_needs(self.model, compute.workers, compute, capacity)

    def batches(self, inputs: Mapping[str, Stored], stack: ExitStack) -> Batches:
        def packed(source: int) -> Packed:
            tokens, rows = inputs[f"tokens/{source}"], inputs[f"rows/{source}"]
            tokens = tokens.only(name for name in tokens.files if not name.startswith("names-"))
            folders = (stack.enter_context(each.opened()) for each in (tokens, rows))
            return open_packed(next(folders), next(folders), rows, self.model.context, self.seed)

        sources = [packed(source) if quota else None for source, quota in enumerate(self.quotas)]
        before = self.before.steps, self.before.read
        return Batches(sources, self.quotas, self.recipe.batch, *before, opening=self.opening)

    def run(self, work: Work) -> Product | None:
        from mixlab.train.group import Group
        from mixlab.train.loop import train
        from mixlab.train.state import Parent

        leads, parent = Group().leads, None
        with ExitStack() as stack:
            if "parent" in work.inputs:
                same = self.before.same_optimizer
                opening = opened_checkpoint(work.inputs["parent"], optimizer=same)
                parent = Parent(stack.enter_context(opening), same)
            run = train(
                self.model,
                self.recipe,
                self.batches(work.inputs, stack),
                seed=self.seed if self.init is None else self.init,
                checkpoints=work.checkpoints.keeping(self.snapshots),
                device=claim_device(work),
                compute=work.compute,
                gpu_share=work.needs.gpu,
                parent=parent,
                on_step=_Progress(work) if leads else lambda run: None,
            )
        return self._product(run, work) if leads else None

    def _product(self, run: "Trained", work: Work) -> Product:
        write_curve(run.curve, work.folder)
        for step in (step for step in self.snapshots if step < run.saved_steps):
            keep_checkpoint(work.checkpoints.at(step), work, optimizer=False)
        own = run.curve[self.before.steps :]
        facts = {
            "checkpoint": run.checkpoint and keep_checkpoint(run.checkpoint, work, optimizer=True),
            "steps": len(run.curve),
            "precision": run.precision,
            "resumed_from": run.resumed_from,
            "tokens_per_second": round(median(row["tokens_per_second"] for row in own)),
            "utilisation": round(median(row["utilisation"] for row in own), 3),
            "peak_memory": max(row["peak_memory"] for row in own),
            **run.setup,
            **run.worsening(self.before.steps),
            **base_of(self.model, work.inputs.get("parent")),
        }
        if spikes := [str(row["step"]) for row in own if row["spike"]]:
            more = f" and {len(spikes) - 5} more" if len(spikes) > 5 else ""
            run.notes.append(f"The loss spiked at step {', '.join(spikes[:5])}{more}.")
        for name, reason in run.setup["kernel"]["failures"].items():
            run.notes.append(
                f"The {name} attention kernel failed its check and was not used: {reason}"
            )
        return Product(facts=facts, notes=run.notes, diverged=run.diverged)


def keep_checkpoint(checkpoint: Checkpoint, work: Work, *, optimizer: bool) -> str:
    (kept := work.folder / checkpoint_folder(checkpoint.step)).mkdir(parents=True)
    files = {
        n: d for n, d in checkpoint.files.items() if optimizer or not n.startswith("optimizer")
    }
    with work.checkpoints.reading(checkpoint._replace(files=files)) as saved:
        for file in files:
            (kept / file).hardlink_to(saved / file)
    return checkpoint_folder(checkpoint.step)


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
