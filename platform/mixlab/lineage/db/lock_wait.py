"""Tracks a wait for a database lock: announces who holds it, and gives up after a limit."""

import os
import socket
import sys
import time
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mixlab.errors import UnavailableError
from mixlab.retry import SILENT_SECONDS, announce, retry_seconds

BUSY_SECONDS = 20
"""How long a bounded wait lasts behind one holder. The wait goes on if the holder changes."""


class LockBusyError(UnavailableError):
    """Another process has held a lock for longer than we wait."""


class LockHolder(NamedTuple):
    name: str = "another process"
    turn: str = ""
    """A token that tells this hold apart from the same process's other holds."""


def process_name() -> str:
    """Return this process's name for others' messages, without its possibly private arguments."""
    ours = Path(*sys.argv[:1]).name in ("mixlab", "__main__.py")
    command = "".join(word for word in sys.argv[1:2] if ours and word.isalpha())
    return f"mixlab {command}".strip() + f" (process {os.getpid()} on {socket.gethostname()})"


@lru_cache(maxsize=64)
def _announce_once(message: str, _period: int) -> None:
    """Announce a message once per period, since many threads may wait for the same lock."""
    announce(message)


class LockWait:
    def __init__(self, subject: str, limit: float | None) -> None:
        """`limit` is the seconds to wait behind one holder. With None, the wait has no end."""
        self.subject, self.limit = subject, limit
        self._began = self._changed = time.monotonic()
        self._holder: LockHolder | None = None
        self._announced = False

    def note(self, holder: LockHolder) -> None:
        """Record a failed try to take the lock, and raise LockBusyError if the time is up."""
        now = time.monotonic()
        if self._holder not in (None, holder):
            self._changed = now
        self._holder, waited = holder, now - self._began
        if waited < SILENT_SECONDS:
            return
        if self.limit is not None and (
            now - self._changed >= self.limit or waited >= retry_seconds()
        ):
            raise LockBusyError(
                f"Waited {waited:.0f} s for {self.subject}, which {holder.name} holds. "
                "Try again when that is done, or resume or end it if it is suspended."
            )
        if not self._announced:
            self._announced = True
            message = f"Waiting for {self.subject}, which {holder.name} holds."
            _announce_once(message, int(now // BUSY_SECONDS))
