"""Store and find the outputs of steps, as `KIND/KEY/ATTEMPT/...` and `KIND/KEY/manifest.json`.

Each attempt writes to its own folder, the manifest is written last, and the first manifest wins. An
output is valid only while its files and its inputs have the digests that it records.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from mixlab.errors import check_format
from mixlab.files import json_digest
from mixlab.storage import Storage, artifact_storage
from mixlab.storage.ranges import DamagedError, RangeFiles

T = TypeVar("T")
FORMAT = 1
MANIFEST = "manifest.json"
DERIVED = "derived/"
"""The folder for files that only save readers work, and are not part of the output's digest."""


class StepOutput(BaseModel):
    """What a step reports about the files that it wrote."""

    facts: dict[str, Any] = {}
    scores: dict[str, float] = {}
    notes: list[str] = []
    diverged: str | None = None


class Artifact(StepOutput):
    """The manifest of a step's output."""

    format: int = FORMAT
    attempt: str
    inputs: dict[str, str]
    """The digests of the artifacts that it was made from, by role."""
    files: dict[str, str]
    etags: dict[str, str] = {}
    """Each file's ETag on S3, which shows that it is unchanged without fetching it."""
    sizes: dict[str, int] = {}
    """Each file's size in bytes. An older manifest has none."""
    derived: dict[str, str] = {}
    """The digests of the files in `derived/`, which a reader must be able to do without."""
    digest: str = ""
    claimed: bool = False
    """Whether it was made by a version in which every study records a claim on what it uses."""
    origin: dict[str, Any]
    """The code and hardware that made it."""
    location: str = Field(exclude=True)
    """The attempt's folder within the storage."""
    prefix: str = Field(default="", exclude=True)
    """The prefix that its files' names get when it becomes part of a step's output."""

    def content_digest(self) -> str:
        return json_digest(self.model_dump(include={"files", *StepOutput.model_fields}))


def checkpoint_prefix(key: str) -> str:
    return f"checkpoints/{key}"


class ArtifactStore:
    """The outputs of all steps, by kind and key."""

    def __init__(self, storage: Storage | None = None, *, patient: bool = False) -> None:
        self.storage = storage or artifact_storage(patient=patient)

    def read_manifest(self, kind: str, key: str) -> Artifact | None:
        """Return a step's manifest without checking its files, or None if it has no valid one."""
        name = f"{kind}/{key}/{MANIFEST}"
        text = self.storage.read(name)
        try:
            fields = json.loads(text or "")
            check_format(fields["format"], FORMAT, self.storage.address(name))
            return Artifact(**fields, location=f"{kind}/{key}/{fields['attempt']}")
        except (ValueError, KeyError, TypeError):
            return None

    def find(self, kind: str, key: str) -> Artifact | None:
        """Return a step's output if its files are intact. The caller checks its inputs."""
        made = self.read_manifest(kind, key)
        if made is None or made.digest != made.content_digest():
            return None
        return made if self.storage.verify(made.location, made.files, made.etags) else None

    def withdraw(self, kind: str, key: str) -> bool:
        """Remove a step's manifest and checkpoints, and return whether it had a manifest."""
        name = f"{kind}/{key}/{MANIFEST}"
        if present := self.storage.read(name) is not None:
            self.storage.remove_folder(checkpoint_prefix(key))
            self.storage.remove(name)
        return present

    def commit(
        self,
        location: str,
        folder: Path,
        product: StepOutput,
        inputs: Mapping[str, str],
        origin: dict[str, Any],
        parts: Sequence[Artifact] = (),
    ) -> None:
        """Publish an attempt's files and parts as the step's output, unless another came first."""
        kind, key, attempt = location.rsplit("/", 2)
        names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())

        def copy(part: Artifact) -> dict[str, str]:
            self.storage.copy(part.location, location, part.files, part.prefix)
            copied = dict(part.files)
            with suppress(FileNotFoundError):
                self.storage.copy(part.location, location, part.derived, part.prefix)
                copied |= part.derived
            return {f"{part.prefix}{name}": digest for name, digest in copied.items()}

        with ThreadPoolExecutor(8) as pool:
            copies = [pair for copied in pool.map(copy, parts) for pair in copied.items()]
        kept = dict(sorted([*self.storage.persist(location, names).items(), *copies]))
        listed = {name: e for name, e in self.storage.list_files(location).items() if name in kept}
        artifact = Artifact(
            **dict(product),
            attempt=attempt,
            inputs=dict(inputs),
            files={name: digest for name, digest in kept.items() if not name.startswith(DERIVED)},
            etags={name: entry.etag for name, entry in listed.items() if entry.etag},
            sizes={name: entry.size for name, entry in listed.items()},
            derived={name: digest for name, digest in kept.items() if name.startswith(DERIVED)},
            claimed=True,
            origin=origin,
            location=location,
        )
        artifact.digest = artifact.content_digest()
        try:
            manifest = artifact.model_dump_json(indent=2)
            self.storage.write(f"{kind}/{key}/{MANIFEST}", manifest, replace=False)
        except FileExistsError:
            # A request that was retried after a lost answer finds its own manifest.
            if (first := self.read_manifest(kind, key)) is None or first.attempt != attempt:
                self.storage.remove_folder(location)


@dataclass(frozen=True)
class ArtifactHandle:
    """A handle with which any worker can open an artifact, or some of its files."""

    store: ArtifactStore
    artifact: Artifact

    @property
    def facts(self) -> dict[str, Any]:
        return self.artifact.facts

    @property
    def files(self) -> dict[str, str]:
        return self.artifact.files

    def only(self, names: Iterable[str]) -> "ArtifactHandle":
        """Return a handle on just the named files."""
        made, files = self.artifact, {name: self.files[name] for name in names}
        etags = {name: made.etags[name] for name in files if name in made.etags}
        sizes = {name: made.sizes[name] for name in files if name in made.sizes}
        kept = {"files": files, "etags": etags, "sizes": sizes, "derived": {}, "origin": {}}
        return ArtifactHandle(self.store, made.model_copy(update=kept))

    @contextmanager
    def _withdraw_on_damage(self, opening: AbstractContextManager[T]) -> Iterator[T]:
        """Withdraw the artifact if it proves damaged, so that its step runs again."""
        store, location = self.store, self.artifact.location
        try:
            with opening as opened:
                yield opened
        except DamagedError as error:
            if not f"{error.address}/".startswith(f"{store.storage.address(location)}/"):
                raise
            kind, key, attempt = location.rsplit("/", 2)
            if (current := store.read_manifest(kind, key)) and current.attempt == attempt:
                store.withdraw(kind, key)
            raise DamagedError(f"{error} Running its study makes it again.") from None

    def open_folder(self) -> AbstractContextManager[Path]:
        """Yield a local folder that holds all the files."""
        made = self.artifact
        opening = self.store.storage.open_folder(made.location, made.files, made.sizes)
        return self._withdraw_on_damage(opening)

    def open_ranges(self) -> AbstractContextManager[RangeFiles]:
        """Yield the files for reading by range, which fetches only the bytes that are read."""
        made = self.artifact
        opening = self.store.storage.open_ranges(made.location, made.files, made.etags, made.sizes)
        return self._withdraw_on_damage(opening)

    def read_derived(self, name: str) -> bytes | None:
        """Return a file from `derived/`, or None if it is missing or damaged."""
        made, name = self.artifact, f"{DERIVED}{name}"
        if digest := made.derived.get(name):
            with suppress(DamagedError), self._open_named(name, digest) as path:
                return path.read_bytes()
        return None

    def open_file(self) -> AbstractContextManager[Path]:
        """Yield the local path of the handle's only file."""
        ((name, digest),) = self.files.items()
        return self._withdraw_on_damage(self._open_named(name, digest))

    def _open_named(self, name: str, digest: str) -> AbstractContextManager[Path]:
        made = self.artifact
        return self.store.storage.open_file(made.location, name, digest, made.sizes.get(name))
