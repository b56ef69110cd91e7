"""The exceptions that mixlab reports in a sentence, without a traceback."""

import bisect
import difflib
import errno
import os
import socket
from collections.abc import Iterable

_MAX_COMPARED = 300
_MAX_LISTED = 100
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_NO_ROOM_WORDS = (*map(os.strerror, _NO_ROOM), "database or disk is full")


class MixlabError(Exception):
    """Something failed for a known reason. The exit status is 1."""


class InputError(MixlabError, ValueError):
    """The user's study, data or arguments are wrong. The exit status is 2."""

    field: str | None = None
    """The setting at fault, as a dotted path."""


class NotFoundError(InputError):
    """No study, run or step has that name or id."""


class UnavailableError(MixlabError):
    """A service does not answer. It is the only known failure that is worth retrying."""

    seconds_away: float = 0
    """How long the service has been down for this process, if that is known."""


class ThrottledError(UnavailableError):
    """The service answers, but asks the client to try again later."""


class DiskFullError(MixlabError):
    """A disk or a quota has no room left."""

    @classmethod
    def at(cls, place: object = None) -> "DiskFullError":
        where = f": there is no free space for {place}" if place else ""
        return cls(
            f"The disk is full on {socket.gethostname()}{where}. Make room, and run it again. "
            "What was saved is intact."
        )


def root_cause(error: BaseException) -> BaseException:
    """Return a DiskFullError if a full disk caused the error, and otherwise the error itself."""
    cause: BaseException | None = error
    seen = []
    while cause is not None and cause not in seen:
        if isinstance(cause, DiskFullError):
            return cause
        if type(cause).__module__.startswith(("psycopg", "botocore")):  # The disk is a server's.
            break
        if getattr(cause, "errno", None) in _NO_ROOM:
            return DiskFullError.at(getattr(cause, "filename", None))
        # SQLite, Arrow and the libraries written in Rust give a message but no errno.
        if not isinstance(cause, MixlabError) and any(w in str(cause) for w in _NO_ROOM_WORDS):
            return DiskFullError.at()
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return error


def check_format(found: int, supported: int, name: object) -> None:
    """Refuse stored data whose format version is newer than this release can read."""
    if found > supported:
        raise MixlabError(f"{name} was written by a newer mixlab. Upgrade to read it.")


def hint(wrong: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest valid name, or lists all when none is near."""
    names = list(valid)
    near = sorted(names)
    if len(near) > _MAX_COMPARED:  # Comparing is slow, so only neighbours in order are tried.
        start = max(0, bisect.bisect(near, wrong) - _MAX_COMPARED // 2)
        near = near[start : start + _MAX_COMPARED]
    if nearest := difflib.get_close_matches(wrong.lower()[:200], near, n=1, cutoff=0.5):
        return f"Did you mean '{nearest[0]}'?"
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return f"Use one of: {', '.join(names[:_MAX_LISTED])}{more}." if names else "There are none."
