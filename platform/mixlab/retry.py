"""Retry with backoff while S3, Postgres or another service is down, and tell the user why.

`retry_briefly` gives up within seconds, and `with_retries` lasts through an outage.
"""

import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import ParamSpec, TypeVar

from mixlab.errors import ThrottledError, UnavailableError
from mixlab.variables import variables

P = ParamSpec("P")
T = TypeVar("T")

SILENT_SECONDS = 2
"""A wait for a lock is announced only if it lasts longer than this."""

_UNREACHABLE_SECONDS = 10
_THROTTLED_SECONDS = 30
_listeners: list[Callable[[str], None]] = []
_announcer = threading.Lock()  # Only one of the threads that an outage stops announces it.


def retry_seconds() -> float:
    return variables().patience_seconds


def announce(message: str) -> None:
    """Tell the newest listener, or else standard error, what this process is waiting for."""
    with suppress(OSError):  # Standard error may be a log on a full disk.
        if listeners := _listeners[-1:]:
            listeners[0](message)
        else:
            print(message, file=sys.stderr, flush=True)


@contextmanager
def announce_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Send the announcements of all of this process's threads to the listener."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def announce_if_slow(message: str) -> Iterator[None]:
    """Announce the message if the block is still running after SILENT_SECONDS."""
    timer = threading.Timer(SILENT_SECONDS, announce, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def run_in_daemon(call: Callable[[], T]) -> Future[T]:
    """Start the call in a daemon thread. An executor's thread would hold up the process's exit."""
    answer: Future[T] = Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return answer


def call_with_timeout(seconds: float, call: Callable[[], T], service: str) -> T:
    """Return the call's result, or raise UnavailableError after `seconds` and leave it running."""
    if not wait([answer := run_in_daemon(call)], seconds).done:
        raise UnavailableError(f"{service} gave no answer in {seconds:g} s. Check that it is up.")
    return answer.result()


def _retry(
    work: Callable[[], T], pause: float, gives_up: Callable[[UnavailableError, int, float], bool]
) -> T:
    """Repeat the work with growing pauses, until `gives_up(error, attempts, seconds)`."""
    import tenacity

    def stop(state: tenacity.RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, UnavailableError)
        return gives_up(error, state.attempt_number, state.seconds_since_start or 0)

    failed = tenacity.retry_if_exception_type(UnavailableError)
    backoff = tenacity.wait_exponential(pause, max=4) + tenacity.wait_random(0, 0.05)
    return tenacity.Retrying(retry=failed, stop=stop, wait=backoff, reraise=True)(work)


def retry_briefly(work: Callable[[], T]) -> T:
    """Try an unreachable service three times within seconds, and a throttled one for 30 s."""

    def gives_up(error: UnavailableError, attempts: int, seconds: float) -> bool:
        if isinstance(error, ThrottledError):
            return attempts >= 3 and seconds >= min(_THROTTLED_SECONDS, retry_seconds())
        return attempts >= 3 or seconds >= _UNREACHABLE_SECONDS

    return _retry(work, 0.1, gives_up)


def with_retries(work: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function so that it is retried while a service is down. It must be idempotent.

    The limit counts from the start of the outage, so consecutive calls do not each wait anew.
    """

    @functools.wraps(work)
    def repeated(*args: P.args, **kwargs: P.kwargs) -> T:
        limit, announced = retry_seconds(), False

        def gives_up(error: UnavailableError, _attempts: int, seconds: float) -> bool:
            nonlocal announced
            error.seconds_away = max(error.seconds_away, seconds)
            left = limit - error.seconds_away
            if left > 0 and not announced and (announced := _announcer.acquire(blocking=False)):
                announce(f"{error} Waiting for up to {math.ceil(left)} s more.")
            return left <= 0

        try:
            return _retry(lambda: work(*args, **kwargs), 0.25, gives_up)
        finally:
            if announced:
                _announcer.release()

    return repeated
