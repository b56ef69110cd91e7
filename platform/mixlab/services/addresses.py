"""Listen on a port, and publish the address of this home's `mixlab serve` while it is running."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mixlab.environment import home
from mixlab.errors import InputError
from mixlab.files import atomic_write, file_lock, is_locked, json_digest

LOOPBACK = "127.0.0.1"
PORT = 8000


def listen(host: str, port: int | None, usual: int) -> socket.socket:
    """Return a listening socket. Without a port, it takes the usual one or else any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, usual if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return listen(host, 0, usual)
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Name another.") from None


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def client_host(host: str) -> str:
    """Return the address at which a client on this machine reaches a server bound to `host`."""
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)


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
