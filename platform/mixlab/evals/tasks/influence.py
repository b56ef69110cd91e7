"""The evaluation that traces a task's answers back to training documents."""

from typing import Literal

from pydantic import Field

from mixlab.evals.formats import AnyFormat
from mixlab.evals.tasks.file import Names, TaskFile
from mixlab.evals.tasks.kind import TaskKind
from mixlab.influence.settings import InfluenceSettings
from mixlab.settings import Count, Text


class Influence(InfluenceSettings, TaskKind):
    """The training documents that made each item's right answer likelier, and the analyses of
    Ruis et al."""

    pipeline = "influence"

    kind: Literal["influence"] = "influence"
    path: Text
    """The task whose items are the queries: a file, a folder of subtasks, or a name."""
    format: AnyFormat | None = None
    """As for any task file."""
    ignore: Names = ()
    """Likewise."""
    queries: Count = Field(default=16, le=1000)
    """The first so many items of each subtask."""

    def refusal(self, key: str) -> str | None:
        if key == "precision":
            return "influence is always traced in fp32. Remove this."
        remedy = "Remove it." if key == "leaks" else "See the task's own keys."
        return super().refusal(key) or self._no_effect(remedy)

    @property
    def file(self) -> TaskFile:
        return TaskFile(path=self.path, format=self.format, ignore=self.ignore)

    @property
    def tracing(self) -> InfluenceSettings:
        return InfluenceSettings(
            **{name: getattr(self, name) for name in InfluenceSettings.model_fields}
        )
