"""The evaluations that a study can ask for."""

from typing import Any, Literal

from pydantic import Field, model_validator

from mixlab.settings import Count, Settings, Text


class Evaluation(Settings):
    """One entry of `evals`. A bare string is its `task`."""

    task: Literal["bpb"] = "bpb"
    """`bpb` is bits per byte on each source's held-out documents."""
    name: Text = "bpb"
    """Its metrics are called `NAME/SOURCE`, and its settings `evals.NAME.SETTING`."""
    max_bytes: Count = Field(default=10**6, ge=64)
    """The most held-out text to score, per source."""

    @model_validator(mode="before")
    @classmethod
    def _bare_task(cls, value: Any) -> Any:
        return {"task": value} if isinstance(value, str) else value
