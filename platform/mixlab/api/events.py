"""Follows a study for the clients of its event stream.

The process that runs a study tells only the database, so the server reads that about once a second.
All clients of one study share those reads, and hold no thread or connection between them.
"""

import threading
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from weakref import WeakValueDictionary

import anyio
from sqlalchemy import func, select

from mixlab.errors import UnavailableError
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import UNENDED, RunRow
from mixlab.lineage.results import current_status, study_by_id
from mixlab.remote.messages import StudyEvent

POLL_SECONDS = 1.0
_READERS = anyio.CapacityLimiter(4)


def read_event(study_id: str) -> StudyEvent:
    with transaction(write=False) as session:
        study = study_by_id(session, study_id)
        (status, error), runs = current_status(session, study), Counter[str]()
        counted = select(RunRow.status, func.count()).filter_by(study_id=study_id)
        for own, count in session.execute(counted.group_by(RunRow.status).order_by(RunRow.status)):
            runs[status if status != "running" and own in UNENDED else own] += count
    left = (study.progress or {}).get("seconds_left") if status == "running" else None
    fields = {"id": study_id, "status": status, "ended": status not in UNENDED, "error": error}
    return StudyEvent.model_validate(fields | {"runs": runs, "seconds_left": left})


class StudyWatch:
    """The latest state of one study, for as long as a client follows it."""

    def __init__(self, study_id: str) -> None:
        self._id, self._lock = study_id, anyio.Lock()
        self._latest: tuple[float, StudyEvent] | None = None

    async def state_after(self, moment: float) -> StudyEvent:
        """Return the state from a read that began after this moment of the monotonic clock."""
        async with self._lock:
            if self._latest is None or self._latest[0] < moment:
                began = time.monotonic()
                event = await anyio.to_thread.run_sync(read_event, self._id, limiter=_READERS)
                self._latest = began, event
            return self._latest[1]

    async def follow(
        self, event: StudyEvent, stopping: threading.Event
    ) -> AsyncIterator[StudyEvent]:
        """Yield this state and each change, until the study ends or the server stops."""
        yield event
        while not (event.ended or stopping.is_set()):
            since = time.monotonic()
            await anyio.sleep(POLL_SECONDS)
            latest = event
            with suppress(UnavailableError):  # The stream outlasts an outage of the database.
                latest = await self.state_after(since)
            if latest != event:
                yield (event := latest)


_WATCHES = WeakValueDictionary[str, StudyWatch]()


def watch_of(study_id: str) -> StudyWatch:
    return _WATCHES.setdefault(study_id, StudyWatch(study_id))
