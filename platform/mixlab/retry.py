"""Waiting for a service or a lock: for how long, and who is told."""

import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import ParamSpec, TypeVar

from mixlab.errors import UnavailableError
from mixlab.variables import variables

P = ParamSpec("P")
T = TypeVar("T")

SILENT_SECONDS = 2
"""A shorter wait for a lock is not worth a word."""

_listeners: list[Callable[[str], None]] = []
_speaking = threading.Lock()  # Of the many threads that one outage stops, one says so.


def retry_seconds() -> float:
    return variables().patience_seconds


def announce(message: str) -> None:
    """Says what this process waits for: to the newest listener, or else on standard error."""
    with suppress(OSError):  # standard error may be a log on a full disk
        if listeners := _listeners[-1:]:
            listeners[0](message)
        else:
            print(message, file=sys.stderr, flush=True)


@contextmanager
def announce_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Sends the announcements of all of this process's threads to the listener."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def announce_if_slow(message: str) -> Iterator[None]:
    """For a blocking call that waits for another process."""
    timer = threading.Timer(SILENT_SECONDS, announce, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def call_with_timeout(seconds: float, call: Callable[[], T], service: str) -> T:
    """Gives a time limit to a call that has none. A call that passes it is left running."""
    answer: Future[T] = Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()  # an executor's would hold up the exit
    if not wait([answer], seconds).done:
        raise UnavailableError(f"{service} gave no answer in {seconds:g} s. Check that it is up.")
    return answer.result()


def with_retries(work: Callable[P, T]) -> Callable[P, T]:
    """Repeats the work while a service is away, and says so. It must be safe to do twice.

    The limit counts from the start of the outage, so that calls in a row do not each wait anew.
    """

    @functools.wraps(work)
    def repeated(*args: P.args, **kwargs: P.kwargs) -> T:
        from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

        limit, speaks = retry_seconds(), False

        def is_over(state: RetryCallState) -> bool:
            nonlocal speaks
            error = state.outcome and state.outcome.exception()
            assert isinstance(error, UnavailableError)
            error.seconds_away = max(error.seconds_away, state.seconds_since_start or 0)
            left = limit - error.seconds_away
            if left > 0 and not speaks and (speaks := _speaking.acquire(blocking=False)):
                announce(f"{error} Waiting for up to {math.ceil(left)} s more.")
            return left <= 0

        retrying = Retrying(
            retry=retry_if_exception_type(UnavailableError),
            stop=is_over,
            wait=wait_exponential(0.25, max=4),
            reraise=True,
        )
        try:
            return retrying(work, *args, **kwargs)
        finally:
            if speaks:
                _speaking.release()

    return repeated
