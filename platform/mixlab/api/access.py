"""The API's token, and how a command on the same machine finds the server."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from mixlab.environment import home
from mixlab.errors import InputError
from mixlab.files import write_whole

PORT = 8000


def token_path() -> Path:
    return home() / "api-token"


def given_token() -> str | None:
    return os.environ.get("MIXLAB_API_TOKEN", "").strip() or None


def stored_token() -> str | None:
    with suppress(FileNotFoundError):
        return token_path().read_text().strip() or None
    return None


def server_token() -> str:
    """MIXLAB_API_TOKEN, or else one that is made once and kept for its owner alone."""
    if (token := given_token()) is None:
        if stored_token() is None:
            write_whole(token_path(), secrets.token_urlsafe(32), private=True)
        token_path().chmod(0o600)
        token = stored_token()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError("The API token must be one line of ASCII. Set MIXLAB_API_TOKEN anew.")
    return token


def announce(url: str) -> None:
    write_whole(home() / "api-url", url)


def announced() -> str | None:
    """Where `mixlab serve` last listened, with this MIXLAB_HOME."""
    with suppress(FileNotFoundError):
        return (home() / "api-url").read_text().strip()
    return None
