"""Finds and removes the stored files that no kept or running study needs.

Lineage and scores always stay. Files of steps that lineage does not know stay too: they may be
`mixlab train`'s, or belong to another database.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session, aliased

from mixlab.errors import InputError
from mixlab.store.artifacts import MANIFEST, Artifacts, checkpoints_of
from mixlab.store.database import transaction
from mixlab.store.locks import COLLECTING, holding, is_held, step_lock, study_lock
from mixlab.store.tables import AttemptRow, StepRow, StudyRow, StudyStepRow
from mixlab.study.results import study_by_name


class Garbage(NamedTuple):
    folder: str
    name: str
    reason: str
    bytes: int


class Collection(NamedTuple):
    dropped: list[StudyRow]
    garbage: list[Garbage]


def _is_active(session: Session, study: StudyRow) -> bool:
    running = study.status == "running" and is_held(session, study_lock(study.name))
    return running or study.is_due


def _dropped(session: Session, names: Sequence[str], old_revisions: bool) -> list[StudyRow]:
    found: list[StudyRow] = []
    for name in names:
        named = study_by_name(session, name)
        every = select(StudyRow).filter_by(name=name)
        found += [named] if named.name != name else session.scalars(every)
    if active := next((study for study in found if _is_active(session, study)), None):
        raise InputError(f"The study '{active.name}' is running or queued. Cancel it first.")
    if old_revisions:
        newer = aliased(StudyRow)
        replaced = select(newer.id).where(
            newer.name == StudyRow.name,
            newer.scale.is_not_distinct_from(StudyRow.scale),
            newer.revision > StudyRow.revision,
            newer.status == "finished",
            newer.kept,
        )
        old = session.scalars(select(StudyRow).where(replaced.exists(), StudyRow.kept)).all()
        found += [study for study in old if not _is_active(session, study)]
    return list({study.id: study for study in found}.values())


def _waste(
    store: Artifacts, kind: str, key: str, parts: dict[str, int], ended: set[str]
) -> Iterator[tuple[str, str, int]]:
    """What can go of a step that is needed. `parts` has the size of each thing in its folder."""
    attempts = parts.keys() & ended
    if attempts and not (len(parts) == 2 and MANIFEST in parts):
        current = store.published(kind, key)
        for attempt in sorted(attempts - {current.attempt} if current else attempts):
            yield f"{kind}/{key}/{attempt}", "a failed or replaced attempt", parts[attempt]


def _find(names: Sequence[str], old_revisions: bool) -> Collection:
    store = Artifacts()
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    for path, entry in store.storage.listing("").items():
        kind, key, part, *_ = [*path.split("/"), "", ""]
        sizes[f"{kind}/{key}"][part] += entry.size

    with transaction(write=False) as session:
        dropped = _dropped(session, names, old_revisions)
        uses = select(StudyStepRow.step_key).join(StudyRow)
        kept = uses.where(StudyRow.kept, StudyRow.id.not_in([study.id for study in dropped]))
        needed = set(session.scalars(kept))
        unended = select(StudyRow).where(StudyRow.status.in_(["queued", "running"]))
        active = [study.id for study in session.scalars(unended) if _is_active(session, study)]
        busy = set(session.scalars(uses.where(StudyRow.id.in_(active))))
        steps = session.execute(
            select(StepRow.key, StepRow.kind, StepRow.label).order_by(StepRow.label)
        ).all()
        ended = set(session.scalars(select(AttemptRow.id).where(AttemptRow.status != "running")))

    garbage = []
    for key, kind, label in (step for step in steps if step.key not in busy):
        output, saved = f"{kind}/{key}", checkpoints_of(key)
        if key not in needed:
            found = [
                (f, "no kept study needs it", sizes[f].total())
                for f in (output, saved)
                if f in sizes
            ]
        else:
            found = list(_waste(store, kind, key, sizes.get(output, {}), ended))
            if saved in sizes and store.find(kind, key):
                found.append((saved, "its run has finished", sizes[saved].total()))
        if found:
            with transaction(write=False) as session:  # `mixlab train` holds only this lock
                if not is_held(session, step_lock(key)):
                    garbage += [Garbage(folder, label, why, size) for folder, why, size in found]
    return Collection(dropped, garbage)


def collect(names: Sequence[str], *, old_revisions: bool, delete: bool) -> Collection:
    """`names` are studies to drop, with all their revisions, or the ids of single revisions."""
    if not delete:
        return _find(names, old_revisions)
    with holding(COLLECTING, patient=False):
        found, storage = _find(names, old_revisions), Artifacts().storage
        with transaction() as session:
            for study in found.dropped:
                session.get_one(StudyRow, study.id).kept = False
        for item in found.garbage:
            storage.remove(f"{item.folder}/{MANIFEST}")  # first, so that no half counts as whole
            storage.remove_folder(item.folder)
    return found
