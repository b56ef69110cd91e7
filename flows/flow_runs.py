"""Call Prefect from outside the flow, to read and change the status and the log of flow runs.

Every call has a time limit, and an outage raises UnavailableError.
"""

import json
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Literal
from uuid import UUID

import httpx
from prefect import State, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import LogCreate
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import FlowRunResponse
from prefect.context import SettingsContext, get_settings_context
from prefect.exceptions import ObjectNotFound
from prefect.settings import (
    PREFECT_API_REQUEST_TIMEOUT,
    PREFECT_CLIENT_MAX_RETRIES,
    get_current_settings,
)
from prefect.states import Cancelled, Completed, Crashed, Pending

from mixlab.errors import MixlabError, UnavailableError
from mixlab.redaction import describe, redact, without_credentials

FLOW = "study"
_UNENDED = TaskRunFilter.model_validate(
    {"state": {"type": {"any_": ["PENDING", "RUNNING", "SCHEDULED"]}}}
)

FlowRunStatus = Literal["queued", "started", "paused", "resuming", "cancelled", "lost"]
"""A flow run is `lost` if it disappeared together with Prefect's database."""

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


def prefect_ui() -> str:
    return without_credentials(get_current_settings().ui_url or "")


def flow_run_url(flow_run: str) -> str:
    """Return the address of a flow run's page.

    A Prefect server has its current UI under /v2, and redirects only its front page there.
    """
    ui = prefect_ui()
    current = ui if ui.endswith("/v2") or "/account/" in ui else f"{ui}/v2"
    return f"{current}/runs/flow-run/{flow_run}"


def id_filter(*flow_runs: str) -> FlowRunFilter:
    return FlowRunFilter.model_validate({"id": {"any_": flow_runs}})


def _read(client: SyncPrefectClient, flow_run: str) -> FlowRun | None:
    """Return the flow run or None. This is a search, since any proxy can answer a GET with 404."""
    return next(iter(client.read_flow_runs(flow_run_filter=id_filter(flow_run))), None)


def _status(state: State[object] | None) -> FlowRunStatus:
    if state is None or state.is_pending():
        return "queued"
    if state.is_cancelling() or state.is_cancelled():
        return "cancelled"
    # Prefect's Pause dialog promises to resume after its timeout, but the server then says Failed.
    if state.is_paused():
        until = state.state_details.pause_timeout
        return "resuming" if until and until < datetime.now(UTC) else "paused"
    if state.is_failed() and "never resumed" in (state.message or ""):
        return "resuming"
    return "resuming" if state.name == "Resuming" else "started"


class FlowRunMonitor:
    """Reads whether users have cancelled, paused or resumed flow runs. Deletion is a cancel.

    A missing flow run was deleted only if its flow still exists, and otherwise the database was
    lost. The monitor therefore remembers the flow of each flow run.
    """

    def __init__(self) -> None:
        self._flows: dict[str, UUID] = {}

    def remember(self, flow_run: FlowRun | FlowRunResponse) -> None:
        self._flows[str(flow_run.id)] = flow_run.flow_id

    def forget(self, flow_run: str) -> None:
        self._flows.pop(flow_run, None)

    def statuses(self, flow_runs: Collection[str]) -> dict[str, FlowRunStatus]:
        """Return the status of many flow runs, which takes one request if they all exist."""
        with prefect_client() as client:
            runs = client.read_flow_runs(flow_run_filter=id_filter(*flow_runs)) if flow_runs else []
        found = {str(run.id): run for run in runs}
        return {each: self.status(each, found.get(each)) for each in flow_runs}

    def status(self, flow_run: str, found: FlowRun | None = None) -> FlowRunStatus:
        """Return the flow run's status. It is read from Prefect, unless it is given as `found`."""
        with prefect_client() as client:
            if found := found or _read(client, flow_run):
                self.remember(found)
                return _status(found.state)
            if flow := self._flows.get(flow_run):
                same = FlowFilter.model_validate({"id": {"any_": [flow]}})
                return "cancelled" if client.read_flows(flow_filter=same) else "lost"
        return "lost"


def log_line(flow_run: str, message: str, level: int = logging.INFO) -> LogCreate:
    return LogCreate(
        name="mixlab",
        level=level,
        message=redact(message),
        timestamp=datetime.now(UTC),
        flow_run_id=UUID(flow_run),
    )


def write_log(lines: Iterable[LogCreate]) -> None:
    with prefect_client() as client:
        client.create_logs(lines)


def set_waiting_state(flow_run: str, state: State[None]) -> None:
    """Set the state of a waiting flow run, unless a user has cancelled or paused it meanwhile."""
    with prefect_client() as client:
        found = _read(client, flow_run)
        if found and _status(found.state) not in ("cancelled", "paused"):
            client.set_flow_run_state(flow_run, state, force=True)


def queued_state() -> State[None]:
    return Pending(name="Queued")


def mark_queued(flow_run: str) -> None:
    set_waiting_state(flow_run, queued_state())


def end_tasks(flow_run: str, status: str, message: str | None) -> None:
    """Mark the flow run's unfinished tasks as cancelled or crashed."""
    state = Cancelled if status == "cancelled" else Crashed
    with prefect_client() as client:
        while tasks := client.read_task_runs(
            flow_run_filter=id_filter(flow_run), task_run_filter=_UNENDED
        ):
            for task in tasks:
                client.set_task_run_state(task.id, state(message=message), force=True)


def end_flow_run(flow_run: str, status: str, message: str | None) -> None:
    """End the flow run and its unfinished tasks, in the state that matches the study's status."""
    end_tasks(flow_run, status, message)
    with prefect_client() as client:
        found = _read(client, flow_run)
        if found is None or (found.state and found.state.is_final()):
            return
        if message:
            client.create_logs([log_line(flow_run, message, logging.ERROR)])
        state = {"finished": Completed, "cancelled": Cancelled}.get(status, Crashed)
        client.set_flow_run_state(flow_run, state(message=message), force=True)
