"""Where the `mixlab serve` of this home listens, for as long as it does."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mixlab.environment import home
from mixlab.files import is_locked, json_digest, locked, write_whole


def _lock(url: str) -> Path:
    return home() / "locks" / json_digest(["api", url])[:24]


@contextmanager
def announcing(url: str, public_url: str) -> Iterator[None]:
    """Stay in the block only while listening there. Afterwards any program may take the port."""
    with locked(_lock(url)):
        write_whole(home() / "api-public-url", public_url)
        write_whole(home() / "api-url", url)
        yield


def announced() -> str | None:
    """The address for a client on this machine. None unless the server is running."""
    with suppress(FileNotFoundError):
        url = (home() / "api-url").read_text(errors="replace").strip()
        return url if is_locked(_lock(url)) else None
    return None


def announced_for_links() -> str | None:
    return (home() / "api-public-url").read_text() if announced() else None
