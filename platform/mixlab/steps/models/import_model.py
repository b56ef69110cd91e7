"""The step that converts a pretrained model into a checkpoint, to score or train further."""

from typing import ClassVar

from pydantic import Field, SkipValidation

from mixlab.data.sources.locations import SourceFile
from mixlab.exchange.published import PublishedModel
from mixlab.model.architecture import Architecture
from mixlab.steps.models.train import write_checkpoint
from mixlab.steps.step import Step, StepContext, check_unchanged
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

    def run(self, ctx: StepContext) -> StepOutput:
        from mixlab.exchange.loading import read_weights

        assert self.published is not None
        name = write_checkpoint(read_weights(self.published), self.model, [], ctx.folder)
        check_unchanged(self.published.files, self.content)
        write_curve([], ctx.folder)
        facts = {"checkpoint": name, "precision": None, "resumed_from": None}
        return StepOutput(facts=facts | {"name": self.published.name})
