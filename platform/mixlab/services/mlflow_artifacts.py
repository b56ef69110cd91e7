"""Make the MLflow server serve the home's files, and the stored weights that logged models link to.

MLflow reads the artifact store only to send a file that a logged model links to. Its
uploads, its deletions and its `gc` act on its own folder, which holds no path into the store.
"""

import posixpath
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow.entities import FileInfo
from mlflow.exceptions import MlflowException
from mlflow.server import handlers
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.model_registry.dbmodels.models import SqlModelVersion
from mlflow.store.tracking.dbmodels.models import SqlExperiment, SqlLoggedModel, SqlRun
from mlflow.utils.uri import validate_path_is_safe, validate_path_within_directory
from sqlalchemy import event
from sqlalchemy.orm.attributes import set_committed_value
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from mixlab.errors import MixlabError
from mixlab.redaction import describe
from mixlab.services.file_stream import FileStream
from mixlab.steps.models.checkpoint_listing import StoredFile
from mixlab.storage.artifacts import ArtifactStore
from mixlab.tracking.locations import ArtifactLocations
from mixlab.tracking.model_links import DATA, LINKS, ModelLinks, open_stored

_DOWNLOADS = "/api/2.0/mlflow-artifacts/artifacts/"
_MODEL_FOLDER = re.compile(r"((?:[^/]+/)*?models/m-[0-9a-f]{32}/artifacts)(?:/|$)")
_LOCATIONS = {
    SqlExperiment: "artifact_location",
    SqlRun: "artifact_uri",
    SqlLoggedModel: "artifact_location",
    SqlModelVersion: "storage_location",
}


class LinkedArtifacts(LocalArtifactRepository):
    """MLflow's folder, in which a logged model also appears to hold the files that it links to."""

    def _links(self, path: str | None) -> dict[str, StoredFile]:
        """Return the linked files of the model that a path lies in, by their paths."""
        if not (model := _MODEL_FOLDER.match(validate_path_is_safe(path or ""))):
            return {}
        if not (file := Path(self.artifact_dir, model[1], LINKS)).is_file():
            return {}
        validate_path_within_directory(self.artifact_dir, str(file))
        try:
            found = ModelLinks.read(file).resolve(ArtifactStore())
        except MixlabError as error:
            raise MlflowException(describe(error)) from None
        return {f"{model[1]}/{DATA}/{name}": stored for name, stored in found.items()}

    def linked_file(self, path: str) -> StoredFile | None:
        """Return the stored file that a path stands for, unless MLflow has a file there."""
        is_own = Path(self.artifact_dir, validate_path_is_safe(path)).exists()
        return None if is_own else self._links(path).get(path)

    def list_artifacts(self, path: str | None = None) -> list[FileInfo]:
        own = super().list_artifacts(path)  # type: ignore[no-untyped-call]
        found = {info.path: info for info in own}
        folder = f"{posixpath.normpath(path or '')}/"
        for name, stored in self._links(path).items():
            if name.startswith(folder):
                first, is_inner, _ = name.removeprefix(folder).partition("/")
                size = None if is_inner else stored.made.artifact.sizes.get(stored.name)
                found[folder + first] = FileInfo(folder + first, bool(is_inner), size)
        return [found[name] for name in sorted(found)]

    def get_local_path(self, artifact_path: str) -> Any:
        """Return None for what may be a link, so that MLflow asks for it on another thread."""
        is_own = Path(self.artifact_dir, validate_path_is_safe(artifact_path)).exists()
        if is_own or not _MODEL_FOLDER.match(artifact_path):
            return super().get_local_path(artifact_path)
        return None

    def download_artifacts(self, artifact_path: str, dst_path: str | None = None) -> Any:
        """Put a file into a folder, from which MLflow sends it to its UI."""
        if dst_path is None or (stored := self.linked_file(artifact_path)) is None:
            super().get_local_path(artifact_path)  # This raises MLflow's own 404.
            return super().download_artifacts(artifact_path, dst_path)  # type: ignore[no-untyped-call]
        target = Path(dst_path, posixpath.basename(artifact_path))
        try:
            with open_stored(stored) as verified:
                if stored.made.store.storage.remote:  # The cache may evict its copy at any time.
                    shutil.copyfile(verified, target)
                else:
                    target.symlink_to(verified)
        except MixlabError as error:
            raise MlflowException(describe(error)) from None
        return str(target)


def _on_read(column: str, translate: Callable[[str], str]) -> Callable[..., None]:
    def listener(row: Any, *_: object) -> None:
        if location := vars(row).get(column):
            set_committed_value(row, column, translate(location))

    return listener


def _translate_addresses(locations: ArtifactLocations) -> None:
    """Make this process read served addresses from the database, which keeps `file://` ones."""
    for table, column in _LOCATIONS.items():
        for name in ("load", "refresh"):
            event.listen(table, name, _on_read(column, locations.served))

    @event.listens_for(SqlModelVersion, "before_insert")
    def store_file_address(_mapper: object, _connection: object, version: Any) -> None:
        if folder := locations.folder(version.storage_location or ""):
            version.storage_location = folder.as_uri()


def with_stored_files(app: ASGIApp) -> ASGIApp:
    """Set this process's MLflow up to follow links, and stream a linked file to its clients.

    MLflow would fetch all of a file from S3 before it answered, and its clients do not wait long.
    """
    _translate_addresses(locations := ArtifactLocations())
    artifacts = LinkedArtifacts(str(locations.root))
    handlers._artifact_repo = artifacts  # type: ignore[assignment]

    async def streaming(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope.get("method") == "GET" and scope["path"].startswith(_DOWNLOADS):
            path = scope["path"].removeprefix(_DOWNLOADS)
            with suppress(MlflowException):  # MLflow meets the same error, and reports it.
                if stored := await run_in_threadpool(artifacts.linked_file, path):
                    answer = FileStream(stored)
        await answer(scope, receive, send)

    return streaming
