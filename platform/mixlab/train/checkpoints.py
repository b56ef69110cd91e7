"""A run's checkpoints: each counts whole or not at all, and damage is noticed.

`step-000004-ID` holds the state after four steps, so training goes on with step 4. The ID keeps
a worker that was given up for dead from writing into its successor's checkpoint. S3 cannot
rename, so a file in `aside/` marks each one that is being written, being removed, or damaged.
The last two are kept, and those that are to be scored.
"""

import json
import uuid
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from mixlab.errors import MixlabError
from mixlab.storage import Storage

FORMAT = 1
KEPT = 2


class Checkpoint(NamedTuple):
    folder: str
    step: int
    files: dict[str, str]


def _step_of(name: str) -> int:
    return int(name.split("-")[1])


class Checkpoints:
    def __init__(self, storage: Storage, folder: str, kept: Collection[int] = ()) -> None:
        self.storage, self.folder, self.kept = storage, folder, frozenset(kept)

    def keeping(self, steps: Collection[int]) -> "Checkpoints":
        return Checkpoints(self.storage, self.folder, steps)

    def _names(self) -> tuple[list[str], set[str]]:
        """Those that count, oldest first, and those set aside."""
        paths = [name.split("/") for name in self.storage.listing(self.folder)]
        aside = {path[1] for path in paths if path[0] == "aside" and path[1].startswith("step-")}
        written = {path[0] for path in paths if path[0].startswith("step-")}
        return sorted(written - aside, key=_step_of), aside

    def _set_aside(self, name: str) -> None:
        self.storage.write(f"{self.folder}/aside/{name}", "")

    def newest_whole(self) -> tuple[Checkpoint | None, list[str]]:
        """The checkpoint to resume from, and a note on each newer one that is damaged."""
        damaged: list[str] = []
        for name in reversed(self._names()[0]):
            if checkpoint := self._if_whole(name):
                for spoiled in damaged:
                    self._set_aside(spoiled)
                return checkpoint, [
                    f"The checkpoint of step {_step_of(spoiled)} is damaged, "
                    f"so training resumed from step {checkpoint.step}."
                    for spoiled in damaged
                ]
            damaged.append(name)
        if damaged:
            raise MixlabError(
                f"Every checkpoint in {self.storage.address(self.folder)} is damaged "
                f"({', '.join(damaged)}). Nothing was changed. "
                "Restore one, or delete that folder to train from the start."
            )
        return None, []

    def at(self, step: int) -> Checkpoint:
        names = (name for name in self._names()[0] if _step_of(name) == step)
        if checkpoint := next(filter(None, map(self._if_whole, names)), None):
            return checkpoint
        raise MixlabError(
            f"The checkpoint of step {step}, which is to be scored, is damaged. Restore it, or "
            f"delete {self.storage.address(self.folder)} to train from the start."
        )

    def _if_whole(self, name: str) -> Checkpoint | None:
        folder = f"{self.folder}/{name}"
        try:
            manifest = json.loads(self.storage.read(f"{folder}/manifest.json") or "")
            if manifest["format"] > FORMAT:
                address = self.storage.address(folder)
                raise MixlabError(f"{address} was written by a newer mixlab. Upgrade to resume it.")
            found = Checkpoint(folder, manifest["step"], dict(manifest["files"]))
        except (ValueError, KeyError, TypeError):
            return None
        whole = found.step == _step_of(name) and self.storage.is_whole(folder, found.files)
        return found if whole else None

    def reading(self, checkpoint: Checkpoint) -> AbstractContextManager[Path]:
        return self.storage.reading(checkpoint.folder, checkpoint.files)

    def begin(self, step: int) -> str:
        """The folder in which the workers are to keep the next checkpoint's files."""
        name = f"step-{step:06d}-{uuid.uuid4().hex[:8]}"
        self._set_aside(name)
        return f"{self.folder}/{name}"

    def publish(self, checkpoint: Checkpoint) -> None:
        manifest = {"format": FORMAT, "step": checkpoint.step, "files": checkpoint.files}
        self.storage.write(f"{checkpoint.folder}/manifest.json", json.dumps(manifest, indent=2))
        self.storage.remove(f"{self.folder}/aside/{checkpoint.folder.rpartition('/')[2]}")
        counting, aside = self._names()
        overtaken = [name for name in aside if _step_of(name) < checkpoint.step]
        old = [name for name in counting[:-KEPT] if _step_of(name) not in self.kept]
        for name in [*old, *overtaken]:
            self._set_aside(name)
            self.storage.remove_folder(f"{self.folder}/{name}")
            self.storage.remove(f"{self.folder}/aside/{name}")
