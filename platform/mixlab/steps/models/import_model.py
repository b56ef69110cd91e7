"""The step that converts a pretrained model into a checkpoint, to score or train further."""

from typing import ClassVar

from pydantic import Field, SkipValidation

from mixlab.data.sources.locations import SourceFile
from mixlab.errors import InputError
from mixlab.exchange.published import PublishedModel
from mixlab.model.architecture import Architecture
from mixlab.model.description import write_architecture
from mixlab.steps.models.train import checkpoint_folder
from mixlab.steps.step import Step, StepContext
from mixlab.storage.artifacts import StepOutput
from mixlab.train.metrics_log import write_curve


class ImportModel(Step):
    """Imports a model. The rest of a plan treats it as a training of zero steps."""

    kind: ClassVar[str] = "import"
    quotas: ClassVar[tuple[int, ...]] = ()
    steps: ClassVar[int] = 0
    end: ClassVar[int] = 0
    flops: ClassVar[float] = 0

    content: str
    """A digest of the model's files."""
    model: Architecture
    published: SkipValidation[PublishedModel | None] = Field(default=None, exclude=True, repr=False)

    def source_files(self) -> list[SourceFile]:
        return list(self.published.files) if self.published else []

    def run(self, work: StepContext) -> StepOutput:
        from safetensors.torch import save_file

        from mixlab.data.sources.locations import content_digest
        from mixlab.exchange.loading import read_weights

        assert self.published is not None
        (folder := work.folder / checkpoint_folder(0)).mkdir(parents=True)
        save_file(read_weights(self.published), folder / "model.safetensors")
        if content_digest(self.published.files) != self.content:
            raise InputError("its files changed after the study was planned. Run the study again.")
        write_architecture(self.model, folder)
        for place in (folder, work.folder):
            write_curve([], place)
        facts = {"checkpoint": checkpoint_folder(0), "precision": None, "resumed_from": None}
        return StepOutput(facts=facts | {"name": self.published.name})
