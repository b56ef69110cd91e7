"""A run's folder of checkpoints, which publishes each one atomically and detects damage.

`step-000004-ID` holds the state after four steps, so training goes on with step 4. The ID keeps
a worker that was given up for dead from writing into its successor's checkpoint. S3 cannot
rename, so a file in `aside/` marks each one that is being written, being removed, or damaged.
The last two are kept, and those that are to be scored.
"""

import json
import uuid
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import NamedTuple

from mixlab.errors import MixlabError, check_format
from mixlab.storage import Storage
from mixlab.storage.ranges import RangeFiles

FORMAT = 1
KEPT = 2


class Checkpoint(NamedTuple):
    folder: str
    step: int
    files: dict[str, str]
    etags: Mapping[str, str] = {}
    """The files' ETags on S3, which show that a file is unchanged without fetching it."""
    sizes: Mapping[str, int] = {}


def _step_of(name: str) -> int:
    return int(name.split("-")[1])


def _shard_of(file: str) -> int:
    """`model-00003.safetensors` is of shard 3, and a file without a number is of shard 0."""
    return int(file.partition(".")[0].partition("-")[2] or 0)


class Checkpoints:
    def __init__(self, storage: Storage, folder: str, kept: Collection[int] = ()) -> None:
        self.storage, self.folder, self.kept = storage, folder, frozenset(kept)

    def with_kept_steps(self, steps: Collection[int]) -> "Checkpoints":
        return Checkpoints(self.storage, self.folder, steps)

    def _names(self) -> tuple[list[str], set[str]]:
        """Return the names of the published checkpoints, oldest first, and those set aside."""
        paths = [name.split("/") for name in self.storage.list_files(self.folder)]
        aside = {path[1] for path in paths if path[0] == "aside" and path[1].startswith("step-")}
        written = {path[0] for path in paths if path[0].startswith("step-")}
        return sorted(written - aside, key=_step_of), aside

    def _set_aside(self, name: str) -> None:
        self.storage.write(f"{self.folder}/aside/{name}", "")

    def candidate(self, damaged: Collection[str]) -> Checkpoint | None:
        """Return the newest checkpoint with a manifest that is not `damaged`. No file is read."""
        names = self._names()[0][::-1]
        untried = (name for name in names if f"{self.folder}/{name}" not in damaged)
        if (checkpoint := next(filter(None, map(self._read_manifest, untried)), None)) or not names:
            return checkpoint
        raise MixlabError(
            f"Every checkpoint in {self.storage.address(self.folder)} is damaged "
            f"({', '.join(names)}). Nothing was changed. "
            "Restore one, or delete that folder to train from the start."
        )

    def resume_from(self, checkpoint: Checkpoint) -> list[str]:
        """Set aside the damaged checkpoints after this one, and return a note on each."""
        names = reversed(self._names()[0])
        damaged = [*takewhile(lambda name: f"{self.folder}/{name}" != checkpoint.folder, names)]
        for name in damaged:
            self._set_aside(name)
        return [
            f"The checkpoint of step {_step_of(name)} is damaged, "
            f"so training resumed from step {checkpoint.step}."
            for name in damaged
        ]

    def at(self, step: int) -> Checkpoint:
        names = (name for name in self._names()[0] if _step_of(name) == step)
        described = filter(None, map(self._read_manifest, names))
        if checkpoint := next(filter(self.verify, described), None):
            return checkpoint
        raise MixlabError(
            f"The checkpoint of step {step}, which is to be scored, is damaged. Restore it, or "
            f"delete {self.storage.address(self.folder)} to train from the start."
        )

    def _read_manifest(self, name: str) -> Checkpoint | None:
        folder = f"{self.folder}/{name}"
        try:
            manifest = json.loads(self.storage.read(f"{folder}/manifest.json") or "")
            check_format(manifest["format"], FORMAT, self.storage.address(folder))
            etags, sizes = dict(manifest.get("etags", {})), dict(manifest.get("sizes", {}))
            found = Checkpoint(folder, manifest["step"], dict(manifest["files"]), etags, sizes)
        except (ValueError, KeyError, TypeError):
            return None
        return found if found.step == _step_of(name) else None

    def verify(self, checkpoint: Checkpoint) -> bool:
        return self.storage.verify(checkpoint.folder, checkpoint.files, checkpoint.etags)

    def open(
        self, checkpoint: Checkpoint, rank: int, size: int
    ) -> AbstractContextManager[RangeFiles]:
        """Each of `size` workers checks its own shards, so none may read until all have opened."""
        folder, _, files, etags, sizes = checkpoint
        own = [name for name in files if _shard_of(name) % size == rank]
        return self.storage.open_ranges(folder, files, etags, sizes, own)

    def begin(self, step: int) -> str:
        """Return a new folder into which the workers write the next checkpoint's files."""
        name = f"step-{step:06d}-{uuid.uuid4().hex[:8]}"
        self._set_aside(name)
        return f"{self.folder}/{name}"

    def publish(self, checkpoint: Checkpoint) -> Checkpoint:
        """Write the manifest, remove old checkpoints, and return this one with its ETags."""
        listed = self.storage.list_files(checkpoint.folder).items()
        entries = {name: entry for name, entry in listed if name in checkpoint.files}
        checkpoint = checkpoint._replace(
            etags={name: entry.etag for name, entry in entries.items() if entry.etag},
            sizes={name: entry.size for name, entry in entries.items()},
        )
        manifest = {"format": FORMAT, **checkpoint._asdict()}
        del manifest["folder"]
        self.storage.write(f"{checkpoint.folder}/manifest.json", json.dumps(manifest, indent=2))
        self.storage.remove(f"{self.folder}/aside/{checkpoint.folder.rpartition('/')[2]}")
        counting, aside = self._names()
        overtaken = [name for name in aside if _step_of(name) < checkpoint.step]
        old = [name for name in counting[:-KEPT] if _step_of(name) not in self.kept]
        for name in [*old, *overtaken]:
            self._set_aside(name)
            self.storage.remove_folder(f"{self.folder}/{name}")
            self.storage.remove(f"{self.folder}/aside/{name}")
        return checkpoint
