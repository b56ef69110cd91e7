"""Ties a lineage database to the one artifact store that holds its files.

Several databases may share a store, and each writes claims there for the steps that it needs. A
database accepts a store at a new address only if it is a copy of its own, as after a restore.
"""

import socket
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import URL, func, or_, select
from sqlalchemy.orm import Session

from mixlab.errors import InputError
from mixlab.lineage.db.database import database_name, database_url, is_shared, transaction
from mixlab.lineage.db.tables import (
    UNENDED,
    ArtifactRow,
    BindingRow,
    RunRow,
    RunStepRow,
    StudyRow,
    StudyStepRow,
)
from mixlab.storage import Storage, artifact_storage, storage_at
from mixlab.storage.claims import CLAIMS, Claim, claim_name, list_claims, write_claim

BESIDE = "the folder `artifacts` beside it"
"""The recorded address of a home's own store, which can be moved along with its database."""
SAMPLE = 20


@dataclass(frozen=True)
class Installation:
    """A database and a store. By default they are those that the environment names."""

    url: URL = field(default_factory=database_url)
    storage: Storage = field(default_factory=artifact_storage)

    @property
    def address(self) -> str:
        """The store's address, in the form that the database records."""
        if self.storage.remote:
            return self.storage.address()
        root = Path(self.storage.address()).resolve()
        if not is_shared(self.url) and root == folder_beside(self.url).resolve():
            return BESIDE
        return f"{root} on {socket.gethostname()}"


def folder_beside(url: URL) -> Path:
    return Path(str(url.database)).absolute().parent / "artifacts"


def recorded_storage(session: Session, url: URL) -> Storage:
    """Return the store that the SQLite database at this address was last used with."""
    address = session.scalar(select(BindingRow.store))
    if not address or address == BESIDE:
        address = str(folder_beside(url))
    elif not address.startswith("s3://"):
        address = address.rpartition(" on ")[0]
    return storage_at(address, patient=True)


def check_binding(installation: Installation | None = None) -> None:
    """Raise InputError if the database's files are in another store. This changes nothing."""
    own = installation or Installation()
    with transaction(write=False, url=own.url) as session:
        row = session.scalar(select(BindingRow))
        if row and row.store == own.address:
            return
        kept = select(StudyRow.id).where(StudyRow.kept).order_by(StudyRow.created_at.desc())
        finished = session.scalar(kept.where(StudyRow.status == "finished").limit(1))
        unended = session.scalar(kept.where(StudyRow.status.in_(UNENDED)).limit(1))
        made = select(ArtifactRow.location).join(RunStepRow).join(RunRow).join(StudyRow)
        models = made.where(StudyRow.kept, RunStepRow.position == 0)
        locations = set(session.scalars(models.order_by(RunRow.number.desc()).limit(SAMPLE)))
    if row and row.store:
        claims = own.storage.list_files(f"{CLAIMS}/{row.database_id}")
        is_copy = f"{finished}.json" in claims if finished else bool(claims)
        if is_copy or not (locations or unended):
            return
        where = f"keeps its files in {row.store}, and not"
    else:  # The first release did not record its store.
        found = sum(bool(own.storage.list_files(location)) for location in locations)
        if 2 * found >= len(locations) or own.address == BESIDE:
            return
        where = "has models that are not"
    raise InputError(
        f"The lineage database {database_name(own.url)} {where} in {own.storage.address()}. "
        "Set MIXLAB_ARTIFACTS to its store. To move a home's files to another store, use "
        "`mixlab transfer`, and if they are lost, `mixlab transfer --adopt`."
    )


def bind(installation: Installation, *, adopt: bool = False) -> str:
    """Tie the database to the store, and return the database's id.

    With `adopt`, the database accepts this store whichever one it had before.
    """
    with transaction(write=False, url=installation.url) as session:
        row = session.scalar(select(BindingRow))
    if row and row.store == installation.address:
        return str(row.database_id)
    if not adopt:
        check_binding(installation)
    with transaction(url=installation.url) as session:
        if (row := session.scalar(select(BindingRow))) is None:
            session.add(row := BindingRow(database_id=uuid.uuid4().hex[:16], store=""))
        database_id: str = row.database_id
    claim_kept_studies(installation, database_id)
    with transaction(url=installation.url) as session:
        session.get_one(BindingRow, database_id).store = installation.address
    return database_id


def code_keys(session: Session, study_ids: Collection[str]) -> set[str]:
    """Return the keys of the stored snapshots that these revisions need, and of their files."""
    own = RunRow.study_id.in_(study_ids)
    # Each run lists all the code that its study had named by then, and later rounds may add some.
    lasts = select(func.max(RunRow.number)).where(own).group_by(RunRow.study_id)
    ends = or_(RunRow.position == 0, RunRow.number.in_(lasts))
    designs = session.scalars(select(RunRow.design).where(own, ends))
    listed = (
        code for each in designs for key in ("code", "stored_code") for code in each.get(key, ())
    )
    return {key for code in listed for key in (code["digest"], *code["files"].values())}


def claim_of(session: Session, study_id: str, url: URL) -> Claim:
    """Return a revision's claim on its steps and code, in the name of the database at `url`."""
    study = session.get_one(StudyRow, study_id)
    steps = session.scalars(select(StudyStepRow.step_key).filter_by(study_id=study_id))
    keys = set(steps) | code_keys(session, [study_id])
    database = database_name(url) + ("" if is_shared(url) else f" on {socket.gethostname()}")
    return Claim(
        id=study.id, name=study.name, revision=study.revision, database=database, keys=keys
    )


def claim_study(installation: Installation, database_id: str, study_id: str) -> None:
    with transaction(write=False, url=installation.url) as session:
        claim = claim_of(session, study_id, installation.url)
    write_claim(installation.storage, database_id, claim)


def claim_kept_studies(installation: Installation, database_id: str) -> None:
    """Write the missing claims of kept studies. A store of the first release has none yet."""
    names = list_claims(installation.storage)
    with transaction(write=False, url=installation.url) as session:
        kept = session.scalars(select(StudyRow.id).where(StudyRow.kept)).all()
    for study_id in kept:
        if claim_name(database_id, study_id) not in names:
            claim_study(installation, database_id, study_id)
