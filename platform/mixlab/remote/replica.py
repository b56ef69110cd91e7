"""Lets the code that reads a home's lineage and artifacts read a server's study unchanged.

The study's rows are copied into a temporary database, and its curves and per-item scores are
downloaded when they are opened. Tables, figures and frames therefore have one implementation.
"""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

from mixlab.errors import MixlabError
from mixlab.lineage.db.database import sqlite_url, use_database
from mixlab.remote.client import Client
from mixlab.remote.downloads import download_files
from mixlab.remote.excerpt import write_excerpt
from mixlab.remote.messages import ServedFile
from mixlab.storage import use_storage
from mixlab.storage.storage import Digests, Sizes, Storage


def result_file_url(location: str, name: str) -> str:
    """Return the route of a curve or of per-item scores, given its artifact's location."""
    return f"/v1/artifacts/{quote(location.rpartition('/')[2], safe='')}/{quote(name, safe='')}"


class ServerStorage(Storage):
    """A server's curves and per-item scores. The API gives no other access to its storage."""

    remote = True

    def __init__(self, client: Client) -> None:
        self._client = client

    def address(self, name: str = "") -> str:
        return f"{self._client.url}/{name}"

    def open_folder(
        self, folder: str, files: Digests, sizes: Sizes | None = None
    ) -> AbstractContextManager[Path]:
        listed = (
            {"name": name, "sha256": digest, "url": result_file_url(folder, name)}
            for name, digest in files.items()
        )
        return download_files(self._client, [self._client.parse(ServedFile, f) for f in listed])

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise MixlabError(
            f"This needs more than the curves and scores that {self._client.url} gives out. Run "
            "the command on the server."
        )

    read = write = list_files = remove = remove_folder = staging_folder = _refuse
    persist = copy = verify = open_ranges = _refuse


@contextmanager
def open_replica(client: Client, study_id: str) -> Iterator[None]:
    """Read lineage and artifacts from the server's study for the duration of the block."""
    excerpt, storage = client.get(f"/v1/studies/{study_id}/record"), ServerStorage(client)
    excerpt["tables"]["binding"] = [{"database_id": "replica", "store": storage.address()}]
    with tempfile.TemporaryDirectory(prefix="mixlab-") as scratch:
        write_excerpt(excerpt, url := sqlite_url(Path(scratch)))
        with use_database(url), use_storage(storage):
            yield
