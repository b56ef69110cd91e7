"""Scores one model on one task, and keeps every item's score."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from mixlab.cluster.resources import Capacity, Resources
from mixlab.data.tokenizers.conventions import Conventions
from mixlab.data.tokenizers.tokenizer import Tokenizer
from mixlab.evals.fake_quant import Quantization, quantize
from mixlab.evals.prompts import sample_passages
from mixlab.evals.settings import Scoring
from mixlab.evals.tasks.first_release import was_misjudged
from mixlab.files import json_digest
from mixlab.model.architecture import Architecture
from mixlab.steps.data.tokenizer import load_tokenizer
from mixlab.steps.device import claim_device, model_resources
from mixlab.steps.evals.leaks import leaked_items
from mixlab.steps.evals.task import load_tasks
from mixlab.steps.models.train import open_checkpoint
from mixlab.steps.step import GUARDS, Step, StepContext
from mixlab.storage.artifacts import ArtifactHandle, StepOutput
from mixlab.train.compute import Compute

if TYPE_CHECKING:
    from mixlab.model.decoder import Decoder


class ModelStep(Step):
    """A step that works on the model of its input."""

    step: int | None = None
    """A checkpoint along the way, in place of the last."""
    model: Architecture = Field(exclude=True)
    """For sizing the work. The key has the model through its input."""
    conventions: Conventions = Field(default=Conventions(), exclude=True)
    departures: dict[str, Any] = Field(default_factory=dict)
    """For the key: the conventions that bear on this step and that the first format ignored."""

    def load_tokenizer(self, inputs: Mapping[str, ArtifactHandle]) -> Tokenizer:
        return load_tokenizer(inputs["tokenizer"]).with_conventions(self.conventions)

    def resources(self, compute: Compute, capacity: Capacity) -> Resources:
        return model_resources(self.model, 1, compute, capacity)

    def load(self, work: StepContext) -> "tuple[Decoder, Tokenizer]":
        from mixlab.kernels.choice import Heads, choose_backend
        from mixlab.model.weights import load_decoder

        with open_checkpoint(work.inputs["model"], self.step) as checkpoint:
            model = self.cast(load_decoder(checkpoint, claim_device(work)))
        model.kernel, shape, like = work.compute.kernel, model.architecture, model.embedding
        heads = Heads(like.device, like.dtype, shape.heads, shape.kv_heads, shape.head_dim)
        for note in choose_backend(model.kernel, heads).notes:
            work.send({"note": note})
        return model, self.load_tokenizer(work.inputs)

    def cast(self, model: "Decoder") -> "Decoder":
        return model


class InferenceStep(ModelStep):
    """A step that only runs its model forward, which it may do in fewer bits."""

    precision: Literal["fp32", "bf16"] = "fp32"
    own_key: str = Field(default="", exclude=True)
    """Under which it is stored if it had no guards."""

    def reuse(self, work: StepContext) -> StepOutput | None:
        """Takes over such a stored result, for when the search has found nothing."""
        store = work.inputs["model"].store
        made = store.find(self.kind, self.own_key) if self.own_key else None
        inputs = {role: x.artifact.digest for role, x in work.inputs.items() if role not in GUARDS}
        if made is None or made.inputs != inputs:
            return None
        with ArtifactHandle(store, made).open_folder() as folder:
            for name in made.files:
                shutil.copyfile(folder / name, work.folder / name)
        return StepOutput(**made.model_dump(include=set(StepOutput.model_fields)))

    def cast(self, model: "Decoder") -> "Decoder":
        from mixlab.model.precision import cast_for_inference

        return cast_for_inference(model, self.precision)


def _measured_bytes(scored: ArtifactHandle) -> dict[tuple[str, int], int | None]:
    from mixlab.data.documents import read_columns

    with scored.open_file() as path:
        rows = read_columns(path, "subtask", "cache_bytes").to_pylist()
    return {
        (subtask, place): row["cache_bytes"]
        for subtask, own in groupby(rows, lambda row: row["subtask"])
        for place, row in enumerate(own)
    }


class ScoreTask(InferenceStep):
    kind: ClassVar[str] = "score"

    scoring: Scoring = Scoring()
    run_code: bool = False
    quantize: Quantization | None = None
    skips_long: bool = Field(default=True, exclude=True)
    """It decides no score, but whether there is one."""

    @property
    def was_unchecked(self) -> bool:
        """The first release checked neither a code task nor how many compressed items fit."""
        return self.run_code or bool(self.scoring.compress and not self.skips_long)

    def run(self, work: StepContext) -> StepOutput:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from mixlab.evals.evaluator import Evaluator
        from mixlab.evals.leaks.items import leak_note, without_items

        leaked = leaked_items(work.inputs["leaks"]) if "leaks" in work.inputs else []
        whole, matched = load_tasks(work.inputs["task"]), work.inputs.get("matched")
        if not (leaked or self.was_unchecked or was_misjudged(whole)) and (
            stored := self.reuse(work)
        ):
            return stored
        tasks = without_items(whole, leaked)
        model, tokenizer = self.load(work)
        rounding = quantize(model, self.quantize, sample_passages(tasks, tokenizer))
        items, metrics, details, notes = Evaluator(
            model,
            tokenizer,
            self.scoring,
            self.run_code,
            _measured_bytes(matched) if matched else None,
            lambda line: work.send({"parts": line}),
            self.skips_long,
        ).evaluate(tasks)
        pq.write_table(pa.Table.from_pylist([*map(asdict, items)]), work.folder / "items.parquet")
        posed = (item for task in tasks.values() for item in self.scoring.select_items(task))
        scored = [one for one, score in zip(posed, items, strict=True) if not score.too_long]
        if leaked:
            notes.append(leak_note(len(leaked), whole))
            details["leaked"] = len(leaked)
        notes += [self.quantize.note] if self.quantize else []
        facts = (
            details
            | rounding
            | {"basis": json_digest([one.model_dump_json() for one in scored])[:16]}
        )
        scores = {
            f"{subtask}/{measure}".lstrip("/"): value
            for subtask, own in metrics.items()
            for measure, value in own.items()
        }
        if not all(map(math.isfinite, scores.values())):
            return StepOutput(facts={"basis": facts["basis"]}, diverged="its scores are not finite")
        return StepOutput(facts=facts, scores=scores, notes=notes)
