"""Reads or generates a task's items, once for all the models that are scored on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import Field, SkipValidation, TypeAdapter

from mixlab.cluster.resources import Capacity, Resources
from mixlab.data.reading.records import Document
from mixlab.data.sources.locations import SourceFile, content_digest
from mixlab.data.sources.task_catalogue import CatalogueFile
from mixlab.data.tokenizers.tokenizer import Tokenizer
from mixlab.errors import InputError
from mixlab.evals.items import Tasks
from mixlab.evals.prompts import derive_seed
from mixlab.evals.tasks import AnyTask
from mixlab.evals.tasks.file import TaskFile
from mixlab.evals.tasks.kind import GeneratedTask, Materials, limit_text
from mixlab.steps.data.documents import ReadDocuments, iter_documents, shards_of
from mixlab.steps.data.tokenizer import load_tokenizer
from mixlab.steps.step import Step, StepContext
from mixlab.storage.artifacts import ArtifactHandle, StepOutput
from mixlab.train.compute import Compute

FORMAT = 1


def text_for_tasks(step: ReadDocuments, address: str) -> ReadDocuments:
    """For a path that is no source. A built-in corpus may have been trained on all the same."""
    return step.model_copy(update={"hold_out": address.startswith("builtin:")})


def text_to_score(documents: ArtifactHandle) -> list[Document]:
    """The held-out documents, or all if none were held out."""
    return limit_text(iter_documents(shards_of(documents, "held_out") or shards_of(documents)))


def generate_tasks(
    kind: GeneratedTask,
    texts: Sequence[Document],
    tokenizer: Tokenizer,
    context: int,
    seed: int,
    half: int | None = None,
) -> Tasks:
    draw = np.random.RandomState(derive_seed(seed) % 2**32)
    if half is not None:
        from mixlab.evals.held_out import half_of

        texts = half_of(texts, half)
    return {"": kind.build(Materials(texts, tokenizer, context, draw))}


class MakeTask(Step):
    kind: ClassVar[str] = "task"

    task: AnyTask
    """Without names: a file's path is its digest here, and a text is an input."""
    context: int = 0
    seed: int = 0
    half: int | None = None
    formats: dict[str, str] = Field(default_factory=dict)
    """The digests of the plug-in formats that may recognise its files."""
    reread: bool = False
    """For the key: the first release made other items of these files."""
    files: SkipValidation[Sequence[SourceFile]] = Field(default=(), exclude=True, repr=False)

    def resources(self, compute: Compute, capacity: Capacity) -> Resources:
        return Resources(
            local_files=any(isinstance(f.path, Path | CatalogueFile) for f in self.files)
        )

    def run(self, work: StepContext) -> StepOutput:
        if isinstance(self.task, TaskFile):
            tasks = self.task.read(self.files)
            if content_digest(self.files) != self.task.path:
                raise InputError("its files changed after planning. Run the study again.")
        else:
            assert isinstance(self.task, GeneratedTask)
            tokenizer, texts = load_tokenizer(work.inputs["tokenizer"]), []
            if "leaks" in work.inputs:
                texts = [*iter_documents(shards_of(work.inputs["leaks"], "0"))]
            if not texts and "documents" in work.inputs:
                texts = text_to_score(work.inputs["documents"])
            tasks = generate_tasks(self.task, texts, tokenizer, self.context, self.seed, self.half)
        (work.folder / "tasks.json").write_bytes(TypeAdapter(Tasks).dump_json(tasks))
        items = sum(len(task.items) for task in tasks.values())
        return StepOutput(facts={"format": FORMAT, "subtasks": len(tasks), "items": items})


def load_tasks(made: ArtifactHandle) -> Tasks:
    with made.open_file() as path:
        return TypeAdapter(Tasks).validate_json(path.read_bytes())
