"""Sitting out a service's outage, for work that has too much behind it to give up at once."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from mixlab.environment import number_setting
from mixlab.errors import UnavailableError

P = ParamSpec("P")
T = TypeVar("T")


def patiently(work: Callable[P, T]) -> Callable[P, T]:
    """Repeats the work while a service is away. It must be safe to do twice."""

    @functools.wraps(work)
    def repeated(*args: P.args, **kwargs: P.kwargs) -> T:
        from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

        retrying = Retrying(
            retry=retry_if_exception_type(UnavailableError),
            stop=stop_after_delay(number_setting("MIXLAB_PATIENCE_SECONDS", 300)),
            wait=wait_exponential(0.25, max=4),
            reraise=True,
        )
        return retrying(work, *args, **kwargs)

    return repeated
