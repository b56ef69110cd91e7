"""The evaluations that a study can ask for."""

import re
from typing import Any, Literal

from pydantic import Field, model_validator

from mixlab.settings import Count, Settings, Text

MAX_CHECKPOINTS = 100


def along_the_way(metric: str) -> tuple[str, int] | None:
    """For a metric scored at a checkpoint: the final metric that it leads to, and its step."""
    match = re.fullmatch(r"(.+/.+)/step-(\d+)", metric)
    return (match[1], int(match[2])) if match else None


class Evaluation(Settings):
    """One entry of `evals`. A bare string is its `task`."""

    task: Literal["bpb"] = "bpb"
    """`bpb` is bits per byte on each source's held-out documents."""
    name: Text = "bpb"
    """Its metrics are called `NAME/SOURCE`, and its settings `evals.NAME.SETTING`."""
    max_bytes: Count = Field(default=10**6, ge=64)
    """The most held-out text to score, per source."""
    every: Count | None = None
    """Also score after every so many steps, as `NAME/SOURCE/step-N`, up to 100 times. The
    training must keep those weights, so a change here trains again."""

    @model_validator(mode="before")
    @classmethod
    def _bare_task(cls, value: Any) -> Any:
        return {"task": value} if isinstance(value, str) else value
