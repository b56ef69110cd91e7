"""The kind of device that a plan is made for. It decides what `precision: auto` means."""

from typing import Literal, NamedTuple, TypeVar

from mixlab.train.settings import TrainSettings

R = TypeVar("R", bound=TrainSettings)


class TargetDevice(NamedTuple):
    kind: Literal["cpu", "cuda"]
    bf16: bool
    """Whether it is a GPU that has bf16 in hardware."""
    reason: str
    """Why the plan assumes it, as a sentence."""
    known: bool = True
    """False if the cluster did not answer, so that the device is a guess."""

    def precision_of(self, asked: Literal["auto", "fp32", "bf16"]) -> Literal["fp32", "bf16"]:
        return ("bf16" if self.bf16 else "fp32") if asked == "auto" else asked

    def resolve(self, recipe: R) -> R:
        return recipe.on_device(gpu=self.kind == "cuda", bf16=self.bf16)
