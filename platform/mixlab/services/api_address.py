"""Publish the address of this home's `mixlab serve` in a file, while the server is running."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mixlab.environment import home
from mixlab.files import atomic_write, file_lock, is_locked, json_digest

PORT = 8000


def _lock(url: str) -> Path:
    return home() / "locks" / json_digest(["api", url])[:24]


@contextmanager
def publish_api_url(url: str, public_url: str) -> Iterator[None]:
    """Publish the API's address for the duration of the block.

    The caller must listen on that address throughout, since any program may take a free port.
    """
    with file_lock(_lock(url)):
        atomic_write(home() / "api-public-url", public_url)
        atomic_write(home() / "api-url", url)
        yield


def running_api_url() -> str | None:
    """Return the API's address for a client on this machine, or None if no server is running."""
    with suppress(FileNotFoundError):
        url = (home() / "api-url").read_text(errors="replace").strip()
        return url if is_locked(_lock(url)) else None
    return None


def public_api_url() -> str | None:
    """Return the API's address for use in links, or None if no server is running."""
    return (home() / "api-public-url").read_text() if running_api_url() else None
