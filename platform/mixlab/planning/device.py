"""The kind of device that a plan is made for, which decides what `precision: auto` means."""

from typing import Literal, NamedTuple, TypeVar

from mixlab.train.settings import TrainSettings

R = TypeVar("R", bound=TrainSettings)


class TargetDevice(NamedTuple):
    """A CPU or a GPU, as far as it affects the keys of a plan."""

    kind: Literal["cpu", "cuda"]
    bf16: bool
    """Whether the device is a GPU that supports bf16 in hardware."""
    reason: str
    """A sentence that tells the user why the plan assumes this device."""
    known: bool = True
    """False if the cluster did not answer, in which case the device is a guess."""

    def precision_of(self, asked: Literal["auto", "fp32", "bf16"]) -> Literal["fp32", "bf16"]:
        return ("bf16" if self.bf16 else "fp32") if asked == "auto" else asked

    def resolve(self, recipe: R) -> R:
        """Return the training settings with each `auto` replaced by its value on this device."""
        return recipe.on_device(gpu=self.kind == "cuda", bf16=self.bf16)
