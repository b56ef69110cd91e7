"""Copies studies with their files from a home to the configured database and store, or back.

The steps are claimed in the target first, then the files are copied, and the database's rows come
last. So the target never reports a model that it lacks, and its `gc` removes nothing meanwhile.
"""

import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, select
from sqlalchemy.orm import Session

from mixlab.errors import InputError, MixlabError
from mixlab.home_folder import make_private
from mixlab.lineage.binding import Installation, bind, check_binding, claim_of, recorded_storage
from mixlab.lineage.copy_store import CopyReport, OutputFiles, copy_store
from mixlab.lineage.db.database import database_name, is_shared, sqlite_url, transaction
from mixlab.lineage.db.tables import ArtifactRow, StudyRow
from mixlab.lineage.transfer_lineage import copy_lineage
from mixlab.storage import artifact_storage
from mixlab.storage.claims import await_removals, write_claim
from mixlab.storage.folder import FolderStorage

Progress = Callable[[int, int], None]


def _is_same(first: URL, second: URL) -> bool:
    if is_shared(first) or is_shared(second):
        return first == second
    return Path(str(first.database)).resolve() == Path(str(second.database)).resolve()


@contextmanager
def _snapshot(url: URL) -> Iterator[Session]:
    """Yield a snapshot of the database. SQLite is copied first, so that no migration touches it."""
    if is_shared(url):
        with transaction(write=False, url=url) as session:
            yield session
        return
    if not (path := Path(str(url.database)).absolute()).is_file():
        raise InputError(f"{path} does not exist, so there are no studies to transfer from there.")
    with tempfile.TemporaryDirectory(prefix="mixlab-transfer-") as scratch:
        try:
            with (
                closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as original,
                closing(sqlite3.connect(Path(scratch, "lineage.db"))) as copy,
            ):
                original.backup(copy)
        except sqlite3.Error as error:
            raise MixlabError(f"{path} cannot be copied: {error}.") from None
        with transaction(write=False, url=sqlite_url(Path(scratch))) as session:
            yield session


def _copy(
    session: Session, source: Installation, target: Installation, progress: Progress
) -> dict[str, Any]:
    same_database = _is_same(source.url, target.url)
    same_store = source.storage.address() == target.storage.address()
    if same_database and same_store:
        raise InputError(
            f"{database_name(target.url)} and {target.storage.address()} are both the source and "
            "the target. Name the other side in MIXLAB_DATABASE_URL and MIXLAB_ARTIFACTS."
        )
    if not same_database:
        database_id, keys = bind(target), set()
        for study_id in session.scalars(select(StudyRow.id).where(StudyRow.kept)).all():
            write_claim(
                target.storage, database_id, claim := claim_of(session, study_id, target.url)
            )
            keys |= claim.keys
        await_removals(target.storage, keys)
    report = CopyReport()
    if not same_store:
        made = session.execute(select(ArtifactRow.location, ArtifactRow.files)).all()
        reported = [OutputFiles(location, files, {}, None) for location, files in made]
        report = copy_store(source.storage, target.storage, reported, progress)
    if same_database:
        bind(target, adopt=True)
        named = select(StudyRow.id, StudyRow.name, StudyRow.revision).order_by(StudyRow.created_at)
        studies = [dict(row) for row in session.execute(named).mappings()]
    else:
        studies = copy_lineage(session, target.url)
    where = {"database": database_name(target.url), "artifacts": target.storage.address()}
    return where | {"studies": studies} | vars(report)


def transfer_from(home: Path, progress: Progress) -> dict[str, Any]:
    """Copy a home's studies into the database and the store that the environment names."""
    target = Installation(storage=artifact_storage(patient=True))
    with _snapshot(url := sqlite_url(home)) as session:
        source = Installation(url, recorded_storage(session, url))
        return _copy(session, source, target, progress)


def transfer_to(home: Path, progress: Progress) -> dict[str, Any]:
    """Copy the studies of the database and the store that the environment names into a home."""
    source = Installation(storage=artifact_storage(patient=True))
    target = Installation(sqlite_url(home), FolderStorage(home / "artifacts"))
    with _snapshot(source.url) as session:
        check_binding(source)
        make_private(home)
        return _copy(session, source, target, progress)
