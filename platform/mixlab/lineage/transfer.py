"""Copies studies with their files from a home to the configured database and store, or back.

The steps are claimed in the target first, then the files are copied, and the database's rows come
last. So the target never reports a model that it lacks, and its `gc` removes nothing meanwhile.

Every transaction on the target is short and adds only what is missing. So the target stays usable,
and an interrupted transfer can be resumed.
"""

import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from typing import Any

from sqlalchemy import URL, insert, select, tuple_, update
from sqlalchemy.orm import Session

from mixlab.errors import InputError, MixlabError
from mixlab.home_folder import make_private
from mixlab.lineage.binding import Installation, bind, check_binding, claim_of, recorded_storage
from mixlab.lineage.copy_store import CopyReport, OutputFiles, copy_store
from mixlab.lineage.db.database import database_name, in_batches, is_shared, sqlite_url, transaction
from mixlab.lineage.db.sqlite import copy_database
from mixlab.lineage.db.tables import (
    UNENDED,
    ArtifactRow,
    AttemptRow,
    Base,
    PlaceRow,
    RequestRow,
    RunRow,
    RunStepRow,
    ScoreRow,
    SourceRow,
    StepInputRow,
    StepRow,
    StudyRow,
    StudyStepRow,
)
from mixlab.lineage.recorder import delete_runs, latest_revision
from mixlab.lineage.study_names import free_name, places_of
from mixlab.storage import artifact_storage
from mixlab.storage.claims import await_removals, write_claim
from mixlab.storage.folder import FolderStorage

Progress = Callable[[int, int], None]

Row = dict[str, Any]
NOT_ENDED = "It had not ended when it was transferred. Run it to go on."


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
            copy_database(path, Path(scratch, "lineage.db"))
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
            claim = claim_of(session, study_id, target.url)
            write_claim(target.storage, database_id, claim)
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


def _rows(session: Session, table: type[Base], *where: Any) -> Iterator[Row]:
    """Yield a table's rows. Times are converted to UTC, as SQLite keeps no time zone."""

    def in_utc(value: object) -> object:
        if isinstance(value, datetime):
            return value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)
        return value

    for row in session.execute(select(table.__table__).where(*where)).mappings():
        yield {name: in_utc(value) for name, value in row.items()}


def _add_missing(session: Session, table: type[Base], rows: Iterable[Row]) -> None:
    columns = list(table.__table__.primary_key)
    for batch in in_batches(rows):
        part = {tuple(row[c.name] for c in columns): row for row in batch}
        present = session.execute(select(*columns).where(tuple_(*columns).in_(list(part))))
        if missing := part.keys() - {tuple(row) for row in present}:
            session.execute(insert(table), [row for key, row in part.items() if key in missing])


def _copy_steps(source: Session, target: URL) -> None:
    for table in (StepRow, StepInputRow, SourceRow):
        for rows in in_batches(_rows(source, table)):
            with transaction(url=target) as session:
                _add_missing(session, table, rows)
    for attempts in in_batches(_rows(source, AttemptRow, AttemptRow.status != "running")):
        ids = [attempt["id"] for attempt in attempts]
        artifacts = list(_rows(source, ArtifactRow, ArtifactRow.attempt_id.in_(ids)))
        scores = list(_rows(source, ScoreRow, ScoreRow.artifact_id.in_(ids)))
        with transaction(url=target) as session:  # Their studies are set once those are there.
            _add_missing(session, AttemptRow, [row | {"study_id": None} for row in attempts])
            _add_missing(session, ArtifactRow, artifacts)
            _add_missing(session, ScoreRow, scores)


def _name_in_target(source: Session, session: Session, name: str) -> str:
    """Return a study's name in the target. Two studies are merged only if they share a revision."""
    ids = source.scalars(select(StudyRow.id).filter_by(name=name)).all()
    if known := session.scalar(select(StudyRow.name).where(StudyRow.id.in_(ids)).limit(1)):
        return known
    places = places_of(source, name)
    if places_of(session, name):
        name = free_name(session, places[0])
    for place in places:
        given = {key: getattr(place, key) for key in ("machine", "folder", "file", "given_name")}
        session.add(PlaceRow(name=name, **given))
    return name


def _copy_runs(source: Session, session: Session, study_id: str) -> None:
    delete_runs(session, study_id)
    for run in sorted(_rows(source, RunRow, RunRow.study_id == study_id), key=itemgetter("number")):
        steps = list(_rows(source, RunStepRow, RunStepRow.run_number == run.pop("number")))
        if run["status"] in UNENDED:
            run["status"] = "cancelled"
        number = session.scalar(insert(RunRow).values(run).returning(RunRow.number))
        session.execute(insert(RunStepRow), [step | {"run_number": number} for step in steps])


def _copy_study(source: Session, session: Session, study: Row) -> StudyRow:
    """Copy one revision. One that the target has is left alone, unless it has since finished."""
    study_id, name = study["id"], study["name"]
    study = study | {"flow_run_id": None, "cancel_requested": False}
    if study["status"] in UNENDED:
        study |= {"status": "cancelled", "error": NOT_ENDED}
    if row := session.get(StudyRow, study_id):
        row.kept |= study["kept"]
        if study["status"] != "finished" or row.status in ("finished", *UNENDED):
            return row
        for key in ("status", "error", "report", "digest"):
            setattr(row, key, study[key])
    else:
        study["name"] = _name_in_target(source, session, name)
        if latest := latest_revision(session, study["name"]):  # Both sides may have edited it.
            study["revision"] = max(study["revision"], latest.revision + 1)
        session.add(row := StudyRow(**study))
    session.flush()
    for table in (StudyStepRow, RequestRow):
        _add_missing(session, table, _rows(source, table, table.study_id == study_id))
    _copy_runs(source, session, study_id)
    for ids in in_batches(source.scalars(select(AttemptRow.id).filter_by(study_id=study_id))):
        unowned = AttemptRow.id.in_(ids), AttemptRow.study_id.is_(None)
        session.execute(update(AttemptRow).where(*unowned).values(study_id=study_id))
    return row


def copy_lineage(source: Session, target: URL) -> list[Row]:
    """Copy all rows, and return each revision's `id`, `name` and `revision` in the target."""
    _copy_steps(source, target)
    copied = []
    order = select(StudyRow.id).order_by(StudyRow.revision, StudyRow.created_at)
    for study_id in source.scalars(order).all():
        (study,) = _rows(source, StudyRow, StudyRow.id == study_id)
        with transaction(url=target) as session:
            row = _copy_study(source, session, study)
        copied.append({"id": row.id, "name": row.name, "revision": row.revision})
    return copied
