"""A run's checkpoints: each appears whole or not at all, and damage is noticed.

`step-000004` holds the state after four steps, so training goes on with step 4. It is written
under another name, with a manifest of digests, and then renamed. The last two are kept.
"""

import json
import shutil
import uuid
from pathlib import Path

from mixlab.errors import MixlabError
from mixlab.files import file_digest, sync, write_whole

FORMAT = 1
KEPT = 2


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def saved(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("step-*"), key=step_of)

    def newest_whole(self) -> tuple[Path | None, list[str]]:
        """The checkpoint to resume from, and a note on each newer one that is damaged."""
        damaged: list[Path] = []
        for path in reversed(self.saved()):
            if _is_whole(path):
                for spoiled in damaged:
                    spoiled.rename(self.folder / f"damaged-{spoiled.name}-{uuid.uuid4().hex[:8]}")
                return path, [
                    f"The checkpoint of step {step_of(spoiled)} is damaged, "
                    f"so training resumed from step {step_of(path)}."
                    for spoiled in damaged
                ]
            damaged.append(path)
        if damaged:
            raise MixlabError(
                f"Every checkpoint in {self.folder} is damaged "
                f"({', '.join(path.name for path in damaged)}). Nothing was changed. "
                "Restore one, or delete that folder to train from the start."
            )
        return None, []

    def begin(self) -> Path:
        """An empty folder for the next checkpoint's files."""
        for leftover in self.folder.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        partial = self.folder / f".partial-{uuid.uuid4().hex}"
        partial.mkdir(parents=True)
        return partial

    def publish(self, partial: Path, step: int, files: dict[str, str]) -> Path:
        """Takes the digests of the folder's files, which are already on the disk."""
        manifest = {"format": FORMAT, "step": step, "files": files}
        write_whole(partial / "manifest.json", json.dumps(manifest, indent=2))
        checkpoint = partial.rename(self.folder / f"step-{step:06d}")
        sync(self.folder)
        for old in self.saved()[:-KEPT]:
            shutil.rmtree(old.rename(self.folder / f".partial-{uuid.uuid4().hex}"))
        return checkpoint


def _is_whole(checkpoint: Path) -> bool:
    try:
        manifest = json.loads((checkpoint / "manifest.json").read_text())
        if manifest["format"] > FORMAT:
            raise MixlabError(f"{checkpoint} was written by a newer mixlab. Upgrade to resume it.")
        return manifest["step"] == step_of(checkpoint) and all(
            file_digest(checkpoint / name) == digest for name, digest in manifest["files"].items()
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False
