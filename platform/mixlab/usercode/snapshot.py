"""A snapshot of one Python file, with the local modules that it imports and its data files.

Code only ever runs from a snapshot, so what runs is what the digest in a step's key describes. A
snapshot pickles as a list of digests, and a worker fetches the contents from the store.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

from mixlab.errors import MixlabError
from mixlab.files import json_digest
from mixlab.storage.artifacts import ArtifactStore
from mixlab.usercode.contents import (
    KIND,
    code_folder,
    fetch_file,
    has_digest,
    keep_file,
    partial_file,
    publish,
)
from mixlab.usercode.errors import ABSOLUTE, STUDY, CodeError
from mixlab.usercode.local_modules import find_local_modules

DIGEST = re.compile("[0-9a-f]{32}")


def _layout(paths: Collection[Path], study: Path, absolute: Collection[Path]) -> dict[Path, Path]:
    """Give each path a place that stays the same when the study's folder is moved or renamed.

    `absolute` are the paths that the study writes as such. All others move with its folder.
    """
    fixed = {path for path in absolute if not path.is_relative_to(study)}
    steps = {path: Path(os.path.relpath(path, study)).parts for path in paths if path not in fixed}
    depth = max((parts.count("..") for parts in steps.values()), default=0)
    return {path: Path("/", ABSOLUTE, *path.parts[1:]) for path in fixed} | {
        path: Path("/", *[STUDY] * (depth - (up := parts.count(".."))), *parts[up:])
        for path, parts in steps.items()
    }


@dataclass(frozen=True)
class Code:
    entry: str
    """The name of the file that the study names, among `files`."""
    files: dict[str, str]
    """The SHA-256 of each module and data file, by its path in the snapshot."""
    modules: dict[str, str]
    """The folder of the snapshot that holds each top-level name that is imported locally."""
    libraries: list[str]
    """The other modules that the code imports."""
    start: str
    """The folder of the snapshot from which the code's relative paths start."""
    origin: Path | None = field(default=None, compare=False)
    """The researcher's folder that `start` stands for, unless the snapshot is from a store."""
    places: dict[str, Path] = field(default_factory=dict, compare=False)
    """Where each of `files` was found, unless the snapshot is from a store."""
    store: ArtifactStore = field(
        default_factory=lambda: ArtifactStore(patient=True), compare=False, repr=False
    )

    def __hash__(self) -> int:
        return hash(self.digest)

    @classmethod
    def take(
        cls,
        entry: Path,
        folders: Sequence[Path],
        data: Sequence[Path],
        study: Path,
        absolute: Collection[Path],
        check: Callable[[Path], None],
    ) -> Self:
        """Copy `entry`, its imports from `folders` and its data. `check` may refuse a module.

        `absolute` has those among `entry` and `data` that the study names by an absolute path.
        """

        def keep(module: Path) -> Path:
            check(module)
            return keep_file(module)

        local = find_local_modules(entry, folders, keep)
        kept = {path: keep_file(path) for path in data} | local.files
        start = study if {*data} - {*absolute} else entry.parent
        named = {*kept, *local.names.values(), start}
        beside = {path for path in named - {*data, study} if path.is_relative_to(entry.parent)}
        layout = _layout(named, study, {*absolute, *(beside if entry in absolute else ())})
        root = os.path.commonpath(
            [new.parent if old in kept else new for old, new in layout.items()]
        )
        names = {old: new.relative_to(root).as_posix() for old, new in layout.items()}
        return cls(
            names[entry],
            dict(sorted((names[path], copy.name) for path, copy in kept.items())),
            {module: names[place] for module, place in local.names.items()},
            sorted(local.others),
            names[start],
            start,
            {names[path]: path for path in kept},
        )

    @classmethod
    def stored(cls, digest: str) -> Self:
        """Return the snapshot that a study stored. This imports nothing."""
        store = ArtifactStore(patient=True)
        if not (made := DIGEST.fullmatch(digest) and store.read_manifest(KIND, digest)):
            raise CodeError(
                f"The code {digest} is not in {store.storage.address()}. Run the study that has it."
            )
        return cls._checked(made.facts, digest)

    @classmethod
    def exported(cls, folder: Path, digest: str) -> Self:
        """Return the snapshot that `export` wrote into this folder. This imports nothing."""
        code = cls._checked(json.loads((folder / f"{digest}.json").read_bytes()), digest)
        for name, expected in code.files.items():
            if keep_file(path := folder / digest / name).name != expected:
                raise CodeError(f"{path} has been changed. Export the model again.")
        return code

    @classmethod
    def _checked(cls, description: dict[str, Any], digest: str) -> Self:
        """Refuse a description that has another digest, or names that lead out of its folder."""
        if json_digest(description)[:32] == digest:
            code = cls(**description)
            names = map(
                PurePosixPath, (code.entry, code.start, *code.files, *code.modules.values())
            )
            inside = not any(name.is_absolute() or ".." in name.parts for name in names)
            if inside and all(re.fullmatch("[0-9a-f]{64}", each) for each in code.files.values()):
                return code
        raise MixlabError(f"The stored code {digest} is damaged. Run its study to store it again.")

    @property
    def description(self) -> dict[str, Any]:
        keys = ("entry", "files", "modules", "libraries", "start")
        return {name: getattr(self, name) for name in keys}

    @cached_property
    def digest(self) -> str:
        return json_digest(self.description)[:32]

    @property
    def folder(self) -> Path:
        """The folder of this home from which the code is imported."""
        return code_folder() / self.digest

    def unpack(self) -> None:
        """Make `folder` hold every file."""
        (self.folder / self.start).mkdir(parents=True, exist_ok=True)
        os.utime(self.folder)  # `mixlab gc` leaves a folder that was used recently.
        for name, digest in self.files.items():
            if not has_digest(path := self.folder / name, digest):
                with partial_file(path.parent) as link:
                    link.hardlink_to(fetch_file(self.store, digest, name))
                    link.replace(path)

    def write(self, folder: Path) -> None:
        """Copy every file to its name below this folder."""
        for name, digest in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(fetch_file(self.store, digest, name), folder / name)

    def export(self, folder: Path) -> None:
        """Write the snapshot into a folder from which `exported` reads it in any home."""
        self.write(folder / self.digest)
        (folder / f"{self.digest}.json").write_text(json.dumps(self.description, indent=2))

    def save(self) -> None:
        """Put the snapshot in the store, where workers and later readers find it."""
        for name, digest in self.files.items():
            publish(self.store, digest, {}, fetch_file(self.store, digest, name))
        publish(self.store, self.digest, self.description, None)
