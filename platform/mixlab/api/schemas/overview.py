"""The forms of `mixlab list --json` and `mixlab status --json`, and of the server's data roots."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict

from mixlab.analysis.results import Status


class Body(BaseModel):
    """A description of JSON that other code writes. A test holds the two to each other."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class DataRoots(Body):
    roots: list[str]
    """The folders and prefixes in MIXLAB_DATA_ROOTS. Relative paths start from the first folder."""
    builtin: list[str]
    """The sources that every study may read."""


class ListedRevision(Body):
    id: str
    name: str
    revision: int
    scale: str | None
    folder: str
    kept: bool
    """This is false once `mixlab gc` has been told to drop the revision."""
    status: Status
    runs: int
    finished: int
    """The number of its runs that have finished."""
    created_at: datetime


class StudyList(Body):
    studies: list[ListedRevision]


class RunProgress(Body):
    id: str
    name: str
    status: Status
    error: str | None
    phase: str | None
    step: int | None
    steps: int | None
    loss: float | None
    tokens_per_second: float | None
    seconds_left: float | None


class StepProgress(Body):
    name: str
    progress: str | None


class StudyProgress(Body):
    id: str
    name: str
    revision: int
    scale: str | None
    status: Status
    error: str | None
    seconds_left: float | None
    seconds_since_report: float | None
    later_runs: int
    """The most runs that later rounds of tuning will add."""
    working_on: list[StepProgress]
    runs: list[RunProgress]
