"""Calls to Prefect. Each has a time limit, and an outage is an UnavailableError with its remedy."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import SettingsContext, get_settings_context
from prefect.exceptions import ObjectNotFound
from prefect.settings import (
    PREFECT_API_REQUEST_TIMEOUT,
    PREFECT_CLIENT_MAX_RETRIES,
    get_current_settings,
)

from mixlab.errors import MixlabError, UnavailableError
from mixlab.redaction import describe, without_credentials

# Prefect's own defaults wait seven minutes for a server that is silent. These wait under one.
_LIMITS: dict[Any, int] = {PREFECT_API_REQUEST_TIMEOUT: 15, PREFECT_CLIENT_MAX_RETRIES: 2}


def _unavailable(error: BaseException | None) -> UnavailableError | None:
    """A 404 or a page of HTML comes from a proxy, or from a server that has lost its database."""
    address = without_credentials(get_current_settings().api.url or "")
    where = f"Prefect at PREFECT_API_URL={address}"
    remedy = "Start it, or unset PREFECT_API_URL to have mixlab start its own."
    if isinstance(error, ObjectNotFound):
        error = error.http_exc
    if isinstance(error, httpx.TransportError | json.JSONDecodeError):
        return UnavailableError(
            f"{where} does not answer ({describe(error).strip(': ')}). {remedy}"
        )
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        if status in (401, 403):
            return UnavailableError(
                f"{where} refuses this client (status {status}). "
                "Set PREFECT_API_AUTH_STRING or PREFECT_API_KEY to what it expects."
            )
        if status not in (409, 422):
            return UnavailableError(f"{where} does not answer (status {status}). {remedy}")
    # Prefect's engine wraps the failure of its first request.
    return _unavailable(error.__cause__) if isinstance(error, RuntimeError) else None


class _Connection:
    """Kept for as long as the settings stay, since making one takes far longer than a call."""

    latest: "_Connection | None" = None

    def __init__(self, given: SettingsContext) -> None:
        self.given, self.profile = given.settings, given.profile
        self.settings = given.settings.copy_with_update(set_defaults=_LIMITS)
        with self.context():  # with settings of its own, it is not the client that a flow closes
            self.client = get_client(httpx_settings={}, sync_client=True)

    def context(self) -> SettingsContext:
        return SettingsContext(profile=self.profile, settings=self.settings)

    @classmethod
    def current(cls) -> "_Connection":
        now, found = get_settings_context(), cls.latest
        if found is None or not (now.settings is found.given or now.settings is found.settings):
            found = cls.latest = cls(now)
        return found


@contextmanager
def prefect_client() -> Iterator[SyncPrefectClient]:
    """The limits hold for every client in the block, the engine's too. The user's own ones win."""
    connection = _Connection.current()
    try:
        with connection.context():
            yield connection.client
    except MixlabError:
        raise
    except Exception as error:
        if outage := _unavailable(error):
            _Connection.latest = None  # after a 404, a client sends no more CSRF tokens
            raise outage from error
        raise
