"""Decides whether a study or a run is read from this home or from the server in MIXLAB_API_URL.

Unless that variable is set, only the home is read and nothing is said. Otherwise both are searched,
and standard error says which one answered.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mixlab.errors import InputError, MixlabError, NotFoundError
from mixlab.lineage.db.database import database_name, database_url, is_shared, transaction
from mixlab.lineage.origins import RunRef
from mixlab.lineage.overview.records import Records, StudyRef
from mixlab.lineage.provenance import find_run
from mixlab.retry import announce
from mixlab.variables import variables

if TYPE_CHECKING:
    from mixlab.remote.server_records import ServerRecords

T = TypeVar("T")

_HOME = Records()
_ONLY_HOME = "`MIXLAB_API_URL= mixlab ...` reads only this home."


def _server() -> "ServerRecords | None":
    if not variables().api_url:
        return None
    from mixlab.remote.client import Client
    from mixlab.remote.server_records import ServerRecords

    return ServerRecords(Client().url)


def _in_home(read: Callable[[], T]) -> T | None:
    """Return what the home has, or None. An empty home is not given a database."""
    if is_shared(url := database_url()) or Path(str(url.database)).exists():
        with suppress(NotFoundError):
            return read()
    return None


@contextmanager
def _asking(server: "ServerRecords") -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise NotFoundError(
            f"Neither this home nor the server at {server.url} has it. The server says: {error}"
        ) from None


def _announce_home(what: str, note: str = "") -> None:
    announce(f"Reading {what} from this home's database, {database_name()}. {note}".strip())


def _announce_server(what: str, server: "ServerRecords", note: str = "") -> None:
    announce(f"Reading {what} from the server at {server.url}. {note}".strip())


def _title(study: StudyRef) -> str:
    return f"{study.name!r}, revision {study.revision},"


def find_study(name: str | None) -> tuple[Records, str]:
    """Return the records that hold the named revision, and its id. See `Records.find`.

    A name that stands for one revision here and for another on the server is refused.
    """
    if (server := _server()) is None:
        return _HOME, _HOME.find(name).id
    own = _in_home(lambda: _HOME.find(name))
    try:
        with _asking(server):
            theirs = server.find(name)
    except MixlabError as error:
        is_missing = isinstance(error, NotFoundError)
        if own is None or (isinstance(error, InputError) and not is_missing):
            raise
        _announce_home(_title(own), "The server has no such study." if is_missing else str(error))
        return _HOME, own.id
    if own and name is not None and own.id != theirs.id:
        raise InputError(
            f"'{name}' stands for two studies. Give the id of one: {own.id} is revision "
            f"{own.revision} in this home, and {theirs.id} is revision {theirs.revision} on the "
            f"server at {server.url}."
        )
    # Two equal references mean that this home shares the server's database, or has a copy.
    if own and (own == theirs or (name is None and own.status == "running")):
        _announce_home(_title(own))
        return _HOME, own.id
    _announce_server(_title(theirs), server, _ONLY_HOME if own else "")
    return server, theirs.id


def find_revisions(name: str | None) -> list[dict[str, Any]]:
    """Describe every revision of one study, or else the latest of each study on the server."""
    if name is not None:
        records, study_id = find_study(name)
        return records.revisions(study_id)
    if (server := _server()) is None:
        return _HOME.revisions(None)
    own = _in_home(lambda: _HOME.revisions(None)) or []
    try:
        theirs = server.revisions(None)
    except MixlabError as error:
        if not own:
            raise
        _announce_home("the studies", str(error))
        return own
    others = len({each["id"] for each in own} - {each["id"] for each in theirs})
    note = f"This home has {others:,} more. {_ONLY_HOME}"
    _announce_server("the studies", server, note if others else "")
    return theirs


def find_lineage(identifier: str) -> dict[str, Any]:
    """Trace a run, a step or a source in this home or, if the home lacks it, on the server."""
    if (server := _server()) is None:
        return _HOME.lineage(identifier)
    if own := _in_home(lambda: _HOME.lineage(identifier)):
        _announce_home("the lineage")
        return own
    with _asking(server):
        theirs = server.lineage(identifier)
    _announce_server("the lineage", server)
    return theirs


def server_of(run: RunRef) -> "ServerRecords | None":
    """Return the server that a run's model must come from, or None if it is this home's.

    A run's id hashes its settings, its data and its seed, so it means one run everywhere.
    """

    def is_trained() -> bool:
        with transaction(write=False) as session:
            found = find_run(session, run.id)
            return found.study.kept and found.steps[0].artifact_id is not None

    server = _server()
    return server if server and not _in_home(is_trained) else None


def _is_recorded(run: RunRef) -> bool:
    with transaction(write=False) as session:
        return bool(find_run(session, run.id))


@contextmanager
def local_run(run: RunRef, phase: str | None) -> Iterator[tuple[str, str | None]]:
    """Yield the run's name and phase, or else a folder with its model from the server."""
    name = run.id if run.step is None else f"{run.id}@{run.step}"
    if server := server_of(run):
        try:
            with _asking(server):
                listed = server.model_files(name, phase)
        except MixlabError:
            if not _in_home(lambda: _is_recorded(run)):  # The home may have an earlier phase.
                raise
        else:
            _announce_server(f"the model of the run {listed.run[:8]!r}", server)
            with server.download(listed) as folder:
                yield str(folder), None
            return
    if variables().api_url:
        _announce_home(f"the model of the run {run.id[:8]!r}")
    yield name, phase
