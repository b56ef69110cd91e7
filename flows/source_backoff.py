"""Planning while a study's own source, such as the Hub, is away. Other studies go ahead."""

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
    def __init__(self) -> None:
        self._since: dict[Hashable, float] = {}
        self._retry_at: dict[Hashable, float] = {}

    def is_due(self, key: Hashable) -> bool:
        return time.monotonic() >= self._retry_at.get(key, 0)

    def plan(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        """Gives up after MIXLAB_PATIENCE_SECONDS, unless what is away is the server's own."""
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
