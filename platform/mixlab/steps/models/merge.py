"""The step that merges several phases' weights into the checkpoint that a phase starts from."""

from contextlib import ExitStack
from typing import ClassVar

from mixlab.model.architecture import Architecture
from mixlab.steps.models.train import open_checkpoint, write_checkpoint
from mixlab.steps.step import Step, StepContext
from mixlab.storage.artifacts import StepOutput
from mixlab.train.metrics_log import read_curve


class MergeModels(Step):
    """Merges the inputs `branch/0`, `branch/1` and so on. The loss curve continues the last's."""

    kind: ClassVar[str] = "merge"

    model: Architecture

    def run(self, ctx: StepContext) -> StepOutput:
        import torch

        from mixlab.model.merging import merge_weights
        from mixlab.model.weights import load_decoder

        with ExitStack() as stack:
            stored = (ctx.inputs[f"branch/{number}"] for number in range(len(ctx.inputs)))
            folders = [stack.enter_context(open_checkpoint(branch)) for branch in stored]
            branches = [load_decoder(each, torch.device("cpu")).state_dict() for each in folders]
            curve = read_curve(folders[-1])
        name = write_checkpoint(merge_weights(branches, self.model), self.model, curve, ctx.folder)
        return StepOutput(facts={"checkpoint": name})
