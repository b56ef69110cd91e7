"""The reads that commands make of recorded studies. A subclass answers them from a server."""

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from mixlab.analysis.results import Results, Status
from mixlab.errors import InputError
from mixlab.lineage.db.database import transaction
from mixlab.lineage.overview.listing import list_revisions
from mixlab.lineage.overview.status import current_study, read_status
from mixlab.lineage.provenance import trace_lineage
from mixlab.lineage.results import current_status, latest_id, read_results, study_by_name


class StudyRef(BaseModel):
    """The revision that a name stands for."""

    id: str = Field(pattern="^[0-9a-f]{16}$")
    name: str
    revision: int
    status: Status
    folder: str


@dataclass(frozen=True)
class Records:
    """The studies in this home's lineage database."""

    def find(self, name: str | None) -> StudyRef:
        """Find a revision by a study's name, id or file. The default is the study that runs now."""
        if name is None or not Path(name).is_file():
            return self.find_named(name, Path.cwd())
        with suppress(InputError):  # A study's name wins over a file that has it too.
            return self.find_named(name, Path.cwd())
        return self.find_file(Path(name))

    def find_named(self, name: str | None, folder: Path) -> StudyRef:
        """Find a revision by a name or an id. `folder` decides between studies of one name."""
        with transaction(write=False) as session:
            row = current_study(session) if name is None else study_by_name(session, name, folder)
            fields = {key: getattr(row, key) for key in StudyRef.model_fields}
            return StudyRef.model_validate(fields | {"status": current_status(session, row)[0]})

    def find_file(self, path: Path) -> StudyRef:
        return self.find_named(latest_id(path), Path.cwd())

    def results(self, study_id: str) -> Results:
        return read_results(study_id, by_id=True)

    def revisions(self, study_id: str | None) -> list[dict[str, Any]]:
        return list_revisions(study_id)

    def status(self, study_id: str) -> dict[str, Any]:
        return read_status(study_id)

    def lineage(self, identifier: str) -> dict[str, Any]:
        return trace_lineage(identifier)

    def open_study(self, study_id: str) -> AbstractContextManager[None]:
        """Let the block read the study's rows, curves and per-item scores."""
        return nullcontext()
