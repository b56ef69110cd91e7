"""Steps' outputs: `KIND/KEY/ATTEMPT/...` and then `KIND/KEY/manifest.json`.

Attempts write apart, the manifest comes last, and the first manifest wins. An output counts
only while its files, and the inputs that it was made from, have the digests that it records.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from mixlab.errors import MixlabError
from mixlab.files import json_digest
from mixlab.storage import Storage, artifact_storage
from mixlab.storage.storage import DamagedError

FORMAT = 1
MANIFEST = "manifest.json"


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
    etags: dict[str, str] = {}
    """On S3, what tells that a file is unchanged without fetching it."""
    digest: str = ""
    origin: dict[str, Any]
    """The code and hardware that made it."""
    location: str = Field(exclude=True)
    """Its folder within the storage."""

    def content_digest(self) -> str:
        return json_digest(self.model_dump(include={"files", *Product.model_fields}))


class Opened(Artifact):
    """An artifact whose files are on this machine."""

    folder: Path = Field(exclude=True)


def checkpoints_of(key: str) -> str:
    return f"checkpoints/{key}"


class Artifacts:
    def __init__(self, storage: Storage | None = None, *, patient: bool = False) -> None:
        self.storage = storage or artifact_storage(patient=patient)

    def published(self, kind: str, key: str) -> Artifact | None:
        """What the step's manifest says, whether or not its files bear that out."""
        name = f"{kind}/{key}/{MANIFEST}"
        text = self.storage.read(name)
        try:
            fields = json.loads(text or "")
            if fields["format"] > FORMAT:
                address = self.storage.address(name)
                raise MixlabError(f"{address} was written by a newer mixlab. Upgrade to read it.")
            return Artifact(**fields, location=f"{kind}/{key}/{fields['attempt']}")
        except (ValueError, KeyError, TypeError):
            return None

    def find(self, kind: str, key: str) -> Artifact | None:
        """The step's output, if it is whole. The caller checks what it was made from."""
        made = self.published(kind, key)
        if made is None or made.digest != made.content_digest():
            return None
        return made if self.storage.is_whole(made.location, made.files, made.etags) else None

    def withdraw(self, kind: str, key: str) -> bool:
        """Makes way for a new attempt. Says whether anything was there."""
        name = f"{kind}/{key}/{MANIFEST}"
        if present := self.storage.read(name) is not None:
            self.storage.remove_folder(checkpoints_of(key))
            self.storage.remove(name)
        return present

    def commit(
        self,
        location: str,
        folder: Path,
        product: Product,
        inputs: Mapping[str, str],
        origin: dict[str, Any],
    ) -> None:
        """Makes what an attempt wrote its step's output, unless another attempt came first."""
        kind, key, attempt = location.split("/")
        names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
        files = self.storage.keep(location, names)
        artifact = Artifact(
            **dict(product),
            attempt=attempt,
            inputs=dict(inputs),
            files=files,
            etags={name: e.etag for name, e in self.storage.listing(location).items() if e.etag},
            origin=origin,
            location=location,
        )
        artifact.digest = artifact.content_digest()
        try:
            manifest = artifact.model_dump_json(indent=2)
            self.storage.write(f"{kind}/{key}/{MANIFEST}", manifest, replace=False)
        except FileExistsError:
            # A request that was repeated, because its answer was lost, collides with itself.
            if (first := self.published(kind, key)) is None or first.attempt != attempt:
                self.storage.remove_folder(location)

    @contextmanager
    def opened(
        self, artifact: Artifact, wanted: Callable[[str], bool] = lambda name: True
    ) -> Iterator[Opened]:
        """An artifact that proves damaged is withdrawn, so that its step counts as not done."""
        files = {name: digest for name, digest in artifact.files.items() if wanted(name)}
        with ExitStack() as stack:
            try:
                folder = stack.enter_context(self.storage.reading(artifact.location, files))
            except DamagedError as error:
                kind, key, attempt = artifact.location.split("/")
                if (current := self.published(kind, key)) and current.attempt == attempt:
                    self.withdraw(kind, key)
                raise DamagedError(f"{error} Running its study makes it again.") from None
            yield Opened(**dict(artifact), folder=folder)
