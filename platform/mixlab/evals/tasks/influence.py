"""The evaluation that attributes a task's answers to training documents by influence functions."""

from typing import Literal

from pydantic import Field

from mixlab.evals.formats import AnyFormat
from mixlab.evals.tasks.file import Names, TaskFile
from mixlab.evals.tasks.kind import TaskKind
from mixlab.influence.settings import InfluenceSettings
from mixlab.settings import Count, Text


class Influence(InfluenceSettings, TaskKind):
    """This finds the training documents that made each item's correct answer more likely, and runs
    the analyses of Ruis et al. on them."""

    pipeline = "influence"

    kind: Literal["influence"] = "influence"
    path: Text
    """The task whose items are the queries: a file, a folder of subtasks, or a name."""
    format: AnyFormat | None = None
    """The format of the task's files, as for any task file."""
    ignore: Names = ()
    """Fields to leave out, as for any task file."""
    queries: Count = Field(default=16, le=1000)
    """The number of queries from each subtask. The first items are taken."""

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
