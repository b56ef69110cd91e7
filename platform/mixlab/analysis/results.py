"""A study's results, as `mixlab results --json` prints them and the Python API returns them."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from mixlab.analysis.comparison import Comparison
from mixlab.analysis.effects import Effect

if TYPE_CHECKING:
    import pandas as pd

Status = Literal["queued", "running", "finished", "failed", "diverged", "cancelled"]


class RunResult(BaseModel):
    id: str
    name: str
    arm: dict[str, Any]
    """The settings that its arm overrides, by path."""
    arm_name: str
    seed: int
    cached: bool
    """Whether it was already complete when the study was last run."""
    tokens: dict[str, int]
    status: Status
    metrics: dict[str, float]
    tokens_at: dict[str, int] = {}
    """The tokens trained on by each scored checkpoint: `step-N`, or `LEAF/step-N`."""
    resumed_from: int | None
    error: str | None
    """Why it failed, or how it diverged."""


class Results(Comparison):
    id: str
    name: str
    revision: int
    scale: str | None
    status: Status
    error: str | None
    report: str | None
    runs: list[RunResult]

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(metric for run in self.runs for metric in run.metrics))

    def to_frame(self) -> "pd.DataFrame":
        """One row per run: `arm`, `seed`, `id`, `status`, the overridden paths and the metrics."""
        import pandas as pd

        return pd.DataFrame(
            {"arm": run.arm_name, "seed": run.seed, "id": run.id, "status": run.status}
            | run.arm
            | run.metrics
            for run in self.runs
        )

    def effects_frame(self) -> "pd.DataFrame":
        """One row per metric and arm."""
        import pandas as pd

        columns = [name for name in Effect.model_fields if name != "differences"]
        return pd.DataFrame([dict(effect) for effect in self.effects], columns=columns)
