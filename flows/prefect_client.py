"""A Prefect client whose calls have a time limit, and whose outages raise UnavailableError."""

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

# Prefect's defaults wait seven minutes for a silent server. These limits wait less than one.
_LIMITS: dict[Any, int] = {PREFECT_API_REQUEST_TIMEOUT: 15, PREFECT_CLIENT_MAX_RETRIES: 2}


def _unavailable(error: BaseException | None) -> UnavailableError | None:
    """Return an UnavailableError if the error means an outage, and otherwise None.

    A 404 or an HTML page counts, since it comes from a proxy or a server that lost its database.
    """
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
    """A client that is reused until the settings change, since creating one is slow."""

    latest: "_Connection | None" = None

    def __init__(self, given: SettingsContext) -> None:
        self.given, self.profile = given.settings, given.profile
        self.settings = given.settings.copy_with_update(set_defaults=_LIMITS)
        # Passing httpx_settings gives a new client, and not the shared one that a flow closes.
        with self.context():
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
    """Yield a client, and translate outages into UnavailableError.

    The time limits apply to every client in the block, including that of Prefect's engine. Limits
    that the user has set take precedence.
    """
    connection = _Connection.current()
    try:
        with connection.context():
            yield connection.client
    except MixlabError:
        raise
    except Exception as error:
        if outage := _unavailable(error):
            _Connection.latest = None  # After a 404, a client sends no more CSRF tokens.
            raise outage from error
        raise
