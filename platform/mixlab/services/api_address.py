"""Where the `mixlab serve` of this home listens, for as long as it does."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mixlab.environment import home
from mixlab.files import atomic_write, file_lock, is_locked, json_digest


def _lock(url: str) -> Path:
    return home() / "locks" / json_digest(["api", url])[:24]


@contextmanager
def publish_api_url(url: str, public_url: str) -> Iterator[None]:
    """Stay in the block only while listening there. Afterwards any program may take the port."""
    with file_lock(_lock(url)):
        atomic_write(home() / "api-public-url", public_url)
        atomic_write(home() / "api-url", url)
        yield


def running_api_url() -> str | None:
    """The address for a client on this machine. None unless the server is running."""
    with suppress(FileNotFoundError):
        url = (home() / "api-url").read_text(errors="replace").strip()
        return url if is_locked(_lock(url)) else None
    return None


def public_api_url() -> str | None:
    return (home() / "api-public-url").read_text() if running_api_url() else None
