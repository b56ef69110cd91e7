"""Keep the contents of code and data files by their SHA-256, in the home and in the store.

A large data file is thus kept once, however often the code that reads it is edited.
"""

import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mixlab.environment import home, writable_home
from mixlab.errors import MixlabError
from mixlab.files import file_digest
from mixlab.storage.artifacts import ArtifactHandle, ArtifactStore, StepOutput
from mixlab.storage.memo import file_digests

KIND = "code"
"""The folder of the home, and the kind of artifact, that holds researchers' code."""
IN_USE_SECONDS = 24 * 3600
"""A copy that changed this recently may belong to a study that is loaded and not yet recorded."""


def code_folder() -> Path:
    return home() / KIND


def has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and file_digests([path]) == [digest]


@contextmanager
def partial_file(folder: Path) -> Iterator[Path]:
    """Yield a unique path in the folder, for a file that is renamed once it is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield (path := folder / f".{uuid.uuid4().hex}")
    finally:
        path.unlink(missing_ok=True)


def keep_file(path: Path) -> Path:
    """Copy a file into the home, and return the copy, which is named by its digest."""
    folder, (digest,) = writable_home() / KIND / "files", file_digests([path])
    if has_digest(folder / digest, digest):
        return folder / digest
    with partial_file(folder) as copy:
        shutil.copyfile(path, copy)
        copy.chmod(0o444)
        # The file may have been edited meanwhile, so the copy is hashed again.
        return copy.replace(folder / file_digest(copy))


def fetch_file(store: ArtifactStore, digest: str, name: str) -> Path:
    """Return the home's copy of a file, and fetch it from the store first if there is none."""
    if has_digest(path := code_folder() / "files" / digest, digest):
        return path
    if (made := store.read_manifest(KIND, digest)) and [*made.files.values()] == [digest]:
        with ArtifactHandle(store, made).open_file() as stored:
            return keep_file(stored)
    raise MixlabError(f"{name} is not in {store.storage.address()}. Run its study to store it.")


def remove_copy(digest: str) -> None:
    """Remove the home's copy of a snapshot or of a file."""
    shutil.rmtree(code_folder() / digest, ignore_errors=True)
    (code_folder() / "files" / digest).unlink(missing_ok=True)


def remove_old_copies(kept: Collection[str]) -> None:
    """Remove the home's other copies, as of code that was only planned, unless they are recent."""
    copies = [*code_folder().glob("[0-9a-f]" * 32), *code_folder().glob("files/*")]
    before = time.time() - IN_USE_SECONDS
    for digest in [path.name for path in copies if path.stat().st_ctime < before]:
        if digest not in kept:
            remove_copy(digest)


def publish(store: ArtifactStore, key: str, facts: dict[str, Any], file: Path | None) -> None:
    """Store an artifact of these facts and this file, unless an intact one is there."""
    if store.find(KIND, key):
        return
    store.withdraw(KIND, key)
    with store.storage.staging_folder(location := f"{KIND}/{key}/{uuid.uuid4().hex[:12]}") as into:
        if file:
            shutil.copyfile(file, into / "content")
        store.commit(location, into, StepOutput(facts=facts), {}, {})
