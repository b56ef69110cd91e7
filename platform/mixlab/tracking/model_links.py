"""The file in a logged model that names its weights in the artifact store, in place of a copy.

Anyone who can write to MLflow can edit that file. A link is therefore followed only to a file that
the manifest of a model, a tokenizer or a researcher's code lists with the same digest.
"""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from mixlab.errors import MixlabError, check_format
from mixlab.steps.models.checkpoint_listing import StoredFile, digest_of
from mixlab.storage.artifacts import ArtifactHandle, ArtifactStore

FORMAT = 1
LINKS = "mixlab-links.json"
DATA = "data"
"""The folder of a logged model that `mixlab.load_model` opens."""

InnerPath = Annotated[str, Field(pattern=r"^(?!(.*/)?\.{1,2}(/|$))[^/\0]+(/[^/\0]+)*\Z")]


def open_stored(file: StoredFile) -> AbstractContextManager[Path]:
    """Open a verified local copy. Unlike a handle, this never withdraws a damaged artifact."""
    made, storage = file.made.artifact, file.made.store.storage
    return storage.open_file(made.location, file.name, digest_of(file), made.sizes.get(file.name))


class FileLink(BaseModel, frozen=True):
    """One file of a step's output."""

    kind: Literal["train", "import", "merge", "tokenizer", "code"]
    key: str = Field(pattern="^[0-9a-f]{16,64}$")
    name: str
    sha256: str

    @classmethod
    def to(cls, file: StoredFile) -> Self:
        kind, key, _ = file.made.artifact.location.split("/")
        fields = {"kind": kind, "key": key, "name": file.name, "sha256": digest_of(file)}
        return cls.model_validate(fields)


class ModelLinks(BaseModel, regex_engine="python-re"):
    format: int = FORMAT
    study: str
    run: str
    """The run's id in mixlab."""
    files: dict[InnerPath, FileLink]
    """The links, by their paths within `DATA`."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            links = cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise MixlabError(f"{path} is damaged, or a newer mixlab wrote it.") from None
        check_format(links.format, FORMAT, path)
        return links

    @property
    def steps(self) -> set[str]:
        """The keys of the linked steps. A snapshot of code stands for all its files."""
        return {
            path.split("/")[1] if link.kind == "code" else link.key
            for path, link in self.files.items()
        }

    def resolve(self, store: ArtifactStore) -> dict[str, StoredFile]:
        """Return each linked file that this store has, by its path."""
        steps = {(link.kind, link.key) for link in self.files.values()}
        manifests = {step: store.read_manifest(*step) for step in steps}
        return {
            path: StoredFile(ArtifactHandle(store, made), link.name)
            for path, link in self.files.items()
            if (made := manifests[link.kind, link.key]) and made.files.get(link.name) == link.sha256
        }
