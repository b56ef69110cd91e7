"""Tells the next revision of a study from an unrelated study that has the same name.

An unrelated study is recorded under a name of its own, such as `study (pilot)`, so that the two
never share results, an MLflow experiment or old revisions.
"""

import socket
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from mixlab.environment import home
from mixlab.errors import InputError
from mixlab.files import json_digest
from mixlab.lineage.db.database import is_shared, transaction
from mixlab.lineage.db.tables import PlaceRow, StudyRow
from mixlab.lineage.recorder import is_revision, latest_revision
from mixlab.planning.plan import Plan
from mixlab.study.loading import Study

DEFAULT_NAME = "study"
"""The name that `mixlab init` and a mapping give a study.

Sharing it does not relate two studies.
"""


def _machine() -> str:
    return f"{socket.gethostname()}:{home()}"


def recorded_names(session: Session, given: str) -> list[str]:
    """Return the recorded names of all studies whose files give this name."""
    others = select(PlaceRow.name).where(PlaceRow.given_name == given).order_by(PlaceRow.name)
    return list(dict.fromkeys([given, *session.scalars(others)]))


def places_of(session: Session, name: str) -> list[PlaceRow]:
    """Return the places from which a study has been run.

    The first release recorded only each revision's folder, so the latest revision's stands for all.
    """
    if places := list(session.scalars(select(PlaceRow).filter_by(name=name))):
        return places
    if (latest := latest_revision(session, name)) is None:
        return []
    machine = "" if is_shared(session.get_bind().engine.url) else _machine()
    return [PlaceRow(name=name, machine=machine, folder=latest.folder, file="", given_name=name)]


def file_of(study: Study) -> str:
    """Return what tells apart the unnamed studies of one folder, or "" for a named study."""
    if study.name != DEFAULT_NAME or study.roots:
        return ""
    label = study.base.document.label
    return json_digest(study.text)[:8] if label == "the study" else Path(label).name


def is_at(places: list[PlaceRow], folder: str, file: str) -> bool:
    """Return whether one of the places is this folder and file. An unknown file matches any."""
    files = {place.file for place in places if place.folder == folder}
    return bool(files) and (not file or file in files or not any(files))


def free_name(session: Session, place: PlaceRow) -> str:
    """Return the first unused name of `NAME`, `NAME (label)`, `NAME (label 2)` and so on."""
    given, stem = place.given_name, Path(place.file).stem
    label = (stem if stem not in ("", given) else Path(place.folder).name)[:40]

    def candidates() -> Iterator[str]:
        yield given
        if label:
            yield f"{given} ({label})"
        yield from (f"{given} ({f'{label} {number}'.strip()})" for number in count(2))

    return next(name for name in candidates() if not places_of(session, name))


def _shares_a_source(latest: StudyRow, plan: Plan) -> bool:
    """Return whether the plan reads one of the revision's sources, by content or by path."""
    if not plan.sources or {key for _, key in plan.sources} & {s.step_key for s in latest.steps}:
        return True
    sources = (source for run in latest.runs for source in run.settings["sources"].values())
    return not {path for path, _ in plan.sources}.isdisjoint(s.get("path") for s in sources)


def _is_related(session: Session, places: list[PlaceRow], here: PlaceRow, plan: Plan) -> bool:
    """Return whether a study that has never been run from here is the one that is planned."""
    latest = latest_revision(session, places[0].name)
    same_folder = is_at(places, here.folder, here.file)
    local = [place for place in places if here.machine and place.machine == here.machine]
    is_still_there = any(Path(place.folder, place.file).exists() for place in local)
    if here.given_name.removesuffix(" (data)") == DEFAULT_NAME:
        if latest is None:
            return same_folder
        has_moved = bool(local) and not is_still_there and latest.text == plan.study.text
        return has_moved or (same_folder and _shares_a_source(latest, plan))
    if same_folder or (latest and is_revision(latest, plan)):
        return True
    return not is_still_there and (latest is None or _shares_a_source(latest, plan))


def identify(session: Session, plan: Plan) -> Plan:
    """Return the plan under its study's recorded name, and record the place that it is run from."""
    study = plan.study
    machine = "" if study.roots else _machine()
    folder, file = str(study.folder), file_of(study)
    here = PlaceRow(machine=machine, folder=folder, file=file, given_name=study.name)
    known = [ps for name in recorded_names(session, study.name) if (ps := places_of(session, name))]
    own = (ps for ps in known if is_at([p for p in ps if p.machine == machine], folder, file))
    related = (places for places in known if _is_related(session, places, here, plan))
    places: list[PlaceRow] = next(chain(own, related), [])
    here.name = places[0].name if places else free_name(session, here)
    session.add_all(places)
    session.flush()
    if session.get(PlaceRow, (here.name, machine, folder, file)) is None:
        session.add(here)
    return replace(plan, study=replace(study, name=here.name))


def with_recorded_name(plan: Plan) -> Plan:
    with transaction() as session:
        return identify(session, plan)


def find_revision(session: Session, given: str, folder: Path, file: str = "") -> StudyRow | None:
    """Return the latest revision of the study with this name, preferring the one in `folder`."""
    latest = [
        row for name in recorded_names(session, given) if (row := latest_revision(session, name))
    ]
    if given == DEFAULT_NAME:  # The first release took all of these for revisions of one study.
        query = select(StudyRow).filter_by(name=given, folder=str(folder))
        last = session.scalar(query.order_by(StudyRow.revision.desc()).limit(1))
        if last and not last.identified:
            latest = [last if row.name == given else row for row in latest]
    if len(latest) < 2:
        return latest[0] if latest else None
    places = {row.id: places_of(session, row.name) for row in latest}
    here = [row for row in latest if is_at(places[row.id], str(folder), file)]
    ours = [row for row in here if any(p.machine == _machine() for p in places[row.id])]
    if len(found := ours or here or [row for row in latest if row.folder == str(folder)]) == 1:
        return found[0]
    listed = "; ".join(f"'{row.name}' from {row.folder} has the id {row.id}" for row in latest)
    raise InputError(
        f"Several studies are called '{given}'. Give the file or the id of one: {listed}."
    )
