"""Steps' outputs, in a folder: `KIND/KEY/ATTEMPT/...` and then `KIND/KEY/manifest.json`.

Attempts write apart, the manifest comes last, and the first manifest wins. An output counts
only while its files, and the inputs that it was made from, have the digests that it records.
"""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from mixlab.environment import home
from mixlab.errors import MixlabError
from mixlab.files import json_digest, seal, write_whole
from mixlab.store.memo import digests

FORMAT = 1


class Product(BaseModel):
    """What a step says about the files that it wrote."""

    facts: dict[str, Any] = {}
    scores: dict[str, float] = {}
    notes: list[str] = []
    diverged: str | None = None


class Artifact(Product):
    format: int = FORMAT
    attempt: str
    inputs: dict[str, str]
    """The digests of the artifacts that it was made from, by role."""
    files: dict[str, str]
    digest: str = ""
    origin: dict[str, Any]
    """The code and hardware that made it."""
    folder: Path = Field(exclude=True)

    def content_digest(self) -> str:
        return json_digest(self.model_dump(include={"files", *Product.model_fields}))


class Artifacts:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root or home() / "artifacts"

    def attempt_folder(self, kind: str, key: str, attempt: str) -> Path:
        return self.root / kind / key / attempt

    def checkpoint_folder(self, key: str, inputs: Mapping[str, str]) -> Path:
        """Shared by a step's attempts, as long as they have the same inputs."""
        return self.root / "checkpoints" / key / json_digest(inputs)[:12]

    def find(self, kind: str, key: str, inputs: Mapping[str, str]) -> Artifact | None:
        """The step's output, if it is whole and was made from inputs with these digests."""
        manifest = self.root / kind / key / "manifest.json"
        try:
            fields = json.loads(manifest.read_text())
            if fields["format"] > FORMAT:
                raise MixlabError(f"{manifest} was written by a newer mixlab. Upgrade to read it.")
            artifact = Artifact(**fields, folder=manifest.parent / fields["attempt"])
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None
        return artifact if artifact.inputs == inputs and is_whole(artifact) else None

    def withdraw(self, kind: str, key: str) -> bool:
        """Makes way for a new attempt, once `find` has refused. Says whether anything was there."""
        manifest = self.root / kind / key / "manifest.json"
        if present := manifest.exists():
            manifest.unlink()
        return present

    def commit(
        self, folder: Path, product: Product, inputs: Mapping[str, str], origin: dict[str, Any]
    ) -> None:
        """Makes an attempt's folder its step's output, unless another attempt came first."""
        artifact = Artifact(
            **dict(product),
            attempt=folder.name,
            inputs=dict(inputs),
            files=seal(folder),
            origin=origin,
            folder=folder,
        )
        artifact.digest = artifact.content_digest()
        try:
            manifest = artifact.model_dump_json(indent=2)
            write_whole(folder.parent / "manifest.json", manifest, replace=False)
        except FileExistsError:
            shutil.rmtree(folder)


def is_whole(artifact: Artifact) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError):
        found = digests([artifact.folder / name for name in artifact.files])
        return found == [*artifact.files.values()] and artifact.digest == artifact.content_digest()
    return False
