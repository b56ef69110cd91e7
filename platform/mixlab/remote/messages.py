"""The bodies that the server writes and its client reads."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from mixlab.analysis.results import Status


def _inside_its_folder(name: str) -> str:
    if not name.isprintable() or {"", ".", ".."} & {*name.split("/")}:
        raise ValueError(f"{name!r} is not the name of a file inside a folder")
    return name


class ServedFile(BaseModel):
    """A file that the server gives out. A client that validates it writes only in its folder."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    name: Annotated[str, AfterValidator(_inside_its_folder)]
    """Its path within the folder that the files are saved to."""
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    url: str = Field(pattern=r"^/v1/[!-~]+$")
    """The route that gives its bytes, without the server's address."""


class SizedFile(ServedFile):
    size: int
    """Its length in bytes."""


class ModelFiles(BaseModel):
    """The files of a checkpoint. `mixlab.load_model` reads a folder that holds them all."""

    run: str
    phase: str
    step: int
    files: list[SizedFile]


class StudyEvent(BaseModel):
    """The whole state of a study, so that a client that missed earlier events lacks nothing."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    status: Status
    ended: bool
    """Whether the study has ended, which makes this event the stream's last."""
    error: str | None
    """Why the study failed, or why it waits."""
    runs: dict[str, int]
    """The number of runs that have each status."""
    seconds_left: float | None
    """The estimated time that its trainings still need."""
