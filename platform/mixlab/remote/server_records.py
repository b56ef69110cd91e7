"""Answers the reads of recorded studies from a server."""

import re
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mixlab.analysis.results import Results
from mixlab.data.sources.locations import full_address
from mixlab.environment import writable_home
from mixlab.errors import NotFoundError
from mixlab.files import atomic_write, json_digest
from mixlab.lineage.overview.records import Records, StudyRef
from mixlab.lineage.study_names import DEFAULT_NAME
from mixlab.remote.client import Client
from mixlab.remote.downloads import download_files
from mixlab.remote.messages import ModelFiles
from mixlab.remote.replica import open_replica
from mixlab.study.loading import read_study_name


@dataclass(frozen=True)
class ServerRecords(Records):
    """The studies of the server at an address."""

    url: str

    def find_named(self, name: str | None, folder: Path) -> StudyRef:
        client = Client(self.url)
        return client.parse(StudyRef, client.get("/v1/lookup", name=name, folder=str(folder)))

    def find_file(self, path: Path) -> StudyRef:
        name, folder = read_study_name(path), path.absolute().parent
        found = self.find_named(name, folder)
        if name == DEFAULT_NAME and found.folder != str(folder):  # Unrelated studies share it.
            raise NotFoundError(f"{path} has not been submitted. Do so with `mixlab submit`.")
        return found

    def results(self, study_id: str) -> Results:
        """Return the results, whose `report` is a copy in this home."""
        client = Client(self.url)
        found = client.parse(Results, client.get(f"/v1/studies/{study_id}"))
        if found.report is None:
            return found
        # A report's name on the server has a digest of its contents, so no copy is ever stale.
        path = writable_home() / "reports" / f"{study_id}-{json_digest(found.report)[:10]}.html"
        if not path.exists():
            with suppress(NotFoundError), client.stream(f"/v1/studies/{study_id}/report") as page:
                atomic_write(path, page.read())
        return found.model_copy(update={"report": str(path) if path.exists() else None})

    def revisions(self, study_id: str | None) -> list[dict[str, Any]]:
        return list(Client(self.url).get("/v1/overview", study=study_id)["studies"])

    def status(self, study_id: str) -> dict[str, Any]:
        return dict(Client(self.url).get(f"/v1/studies/{study_id}/status"))

    def lineage(self, identifier: str) -> dict[str, Any]:
        if identifier.isprintable() and not re.fullmatch("[0-9a-f]*", identifier):
            identifier = full_address(identifier, Path.cwd())
        encoded = quote(identifier, safe="", errors="replace")
        return dict(Client(self.url).get(f"/v1/lineage/{encoded}"))

    def open_study(self, study_id: str) -> AbstractContextManager[None]:
        return open_replica(Client(self.url), study_id)

    def model_files(self, run: str, phase: str | None) -> ModelFiles:
        """List the files of the model that `RUN` or `RUN@STEP` names."""
        client = Client(self.url)
        return client.parse(ModelFiles, client.get(f"/v1/runs/{run}/model", phase=phase))

    def download(self, model: ModelFiles) -> AbstractContextManager[Path]:
        return download_files(Client(self.url), model.files)
