"""The API's token, and how a command on the same machine finds the server."""

from pathlib import Path

from mixlab.credentials import API_TOKEN
from mixlab.environment import home
from mixlab.services.api_address import running_api_url

__all__ = ["PORT", "running_api_url", "server_token", "token_path"]

PORT = 8000


def token_path() -> Path:
    return home() / API_TOKEN.file


def server_token() -> str:
    """MIXLAB_API_TOKEN, or else one that is made once and kept for its owner alone."""
    return API_TOKEN.get_or_create(home())
