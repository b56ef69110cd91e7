"""The failures that mixlab explains in a sentence, without a traceback."""

import difflib
from collections.abc import Iterable


class MixlabError(Exception):
    """Something failed for a known reason. Exit status 1."""


class InputError(MixlabError, ValueError):
    """The user's study, data or arguments are wrong. Exit status 2."""

    field: str | None = None
    """The setting at fault, as a dotted path."""


class NotFoundError(InputError):
    """No study, run or step has that name or id."""


class UnavailableError(MixlabError):
    """A service does not answer. Of the known failures, this one alone may pass by itself."""


def hint(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them when none is near."""
    names = list(valid)
    if nearest := difflib.get_close_matches(wrong.lower(), names, n=1, cutoff=0.5):
        return f"Did you mean '{nearest[0]}'?"
    return f"Use one of: {', '.join(names)}." if names else "There are none."
