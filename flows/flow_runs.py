"""Prefect's flow runs, seen from outside the flow: their links, cancels and true endings."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import httpx
from prefect import State, get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Completed, Crashed, Failed, Pending

from mixlab.errors import UnavailableError
from mixlab.redaction import describe, without_credentials

FLOW = "study"
_UNENDED = TaskRunFilter.model_validate(
    {"state": {"type": {"any_": ["PENDING", "RUNNING", "SCHEDULED"]}}}
)


def prefect_ui() -> str:
    return without_credentials(get_current_settings().ui_url or "")


@contextmanager
def translate_outage() -> Iterator[None]:
    """Raises UnavailableError if Prefect is away. Its client does not retry a first connection."""
    try:
        yield
    except (httpx.TransportError, httpx.HTTPStatusError) as error:
        if isinstance(error, httpx.HTTPStatusError) and not error.response.is_server_error:
            raise
        address = without_credentials(get_current_settings().api.url or "")
        raise UnavailableError(
            f"Prefect at PREFECT_API_URL={address} does not answer ({describe(error)}). "
            "Start it, or unset PREFECT_API_URL to have mixlab start its own."
        ) from error


def require_prefect() -> None:
    with translate_outage(), get_client(sync_client=True) as client:
        client.hello()


def tasks_of(flow_run: str) -> FlowRunFilter:
    return FlowRunFilter.model_validate({"id": {"any_": [flow_run]}})


def is_cancelled(flow_run: str) -> bool:
    """Whether someone has pressed Cancel or Delete."""
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        state = client.read_flow_run(UUID(flow_run)).state
        return bool(state and (state.is_cancelling() or state.is_cancelled()))
    return True


def mark_queued(flow_run: str) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(flow_run, Pending(name="Queued"), force=True)


def refuse(flow_run: str, message: str) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(flow_run, Failed(message=message), force=True)


def end_flow_run(flow_run: str, status: str, message: str | None) -> None:
    """Ends whatever of it has not ended, as suits the study's status."""
    state = Cancelled if status == "cancelled" else Crashed
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        while tasks := client.read_task_runs(
            flow_run_filter=tasks_of(flow_run), task_run_filter=_UNENDED
        ):
            for task in tasks:
                client.set_task_run_state(task.id, state(message=message), force=True)
        found = client.read_flow_run(UUID(flow_run)).state
        if found is None or not found.is_final():
            last: State[None] = Completed() if status == "finished" else state(message=message)
            client.set_flow_run_state(flow_run, last, force=True)
