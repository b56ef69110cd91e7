"""Retry planning with backoff while a study's source, such as the Hub, is down.

Other studies in the queue go ahead meanwhile.
"""

import time
from collections.abc import Callable, Hashable

from mixlab.cluster.hardware import require_ray
from mixlab.errors import MixlabError, UnavailableError
from mixlab.lineage import queue
from mixlab.planning.plan import Plan
from mixlab.retry import retry_seconds
from mixlab.storage import artifact_storage

RETRY_SECONDS = (5, 60)


class SourceUnavailableError(UnavailableError):
    """A service that only this study needs does not answer."""


class SourceBackoff:
    """Remembers since when each job's source has been down, and when to try it again."""

    def __init__(self) -> None:
        self._since: dict[Hashable, float] = {}
        self._retry_at: dict[Hashable, float] = {}

    def is_due(self, key: Hashable) -> bool:
        return time.monotonic() >= self._retry_at.get(key, 0)

    def plan(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        """Return `make()`, or raise SourceUnavailableError and schedule the next try.

        It gives up after MIXLAB_PATIENCE_SECONDS. An outage of the server's own database, storage
        or Ray is raised as it is, and never counts against that limit.
        """
        since = self._since.pop(key, time.monotonic())
        self._retry_at.pop(key, None)
        try:
            return make()
        except UnavailableError as error:
            queue.free_slots()
            artifact_storage().read("reports/none")
            require_ray()
            waited = time.monotonic() - since
            if waited >= retry_seconds():
                raise MixlabError(f"{error} It was tried for {waited:.0f} seconds.") from error
            shortest, longest = RETRY_SECONDS
            self._since[key] = since
            self._retry_at[key] = time.monotonic() + min(max(shortest, waited / 4), longest)
            raise SourceUnavailableError(str(error)) from error
