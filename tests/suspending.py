"""Suspends a server: its kernel still takes connections and packets, and nothing answers."""

from contextlib import contextmanager, suppress

import psutil


@contextmanager
def suspended(process):
    """With all that it has started."""
    process.suspend()
    family = [process, *process.children(recursive=True)]
    try:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.suspend()
        yield
    finally:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.resume()
