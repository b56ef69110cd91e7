"""Retry a request to S3 or the Hub for a few seconds, even in an interactive command."""

from collections.abc import Callable
from typing import TypeVar

from mixlab.errors import UnavailableError
from mixlab.variables import variables

T = TypeVar("T")
SILENT_SECONDS = 10
BUSY_SECONDS = 30


class ThrottledError(UnavailableError):
    """The service answers, but asks the client to try again later."""


def retry_briefly(work: Callable[[], T]) -> T:
    """Try an unreachable service three times within seconds, and a throttled one for 30 s."""
    import tenacity

    def gives_up(state: tenacity.RetryCallState) -> bool:
        seconds = state.seconds_since_start or 0
        if state.outcome and isinstance(state.outcome.exception(), ThrottledError):
            limit = min(BUSY_SECONDS, variables().patience_seconds)
            return state.attempt_number >= 3 and seconds >= limit
        return state.attempt_number >= 3 or seconds >= SILENT_SECONDS

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(UnavailableError),
        stop=gives_up,
        wait=tenacity.wait_exponential(0.1, max=4) + tenacity.wait_random(0, 0.05),
        reraise=True,
    )
    return retrying(work)
