"""Read and change Prefect flow runs from outside the flow: their status, logs and final state."""

import logging
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Literal
from uuid import UUID

from prefect import State
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import LogCreate
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import FlowRunResponse
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Completed, Crashed, Pending

from mixlab.flows.prefect_client import prefect_client
from mixlab.redaction import redact, without_credentials

FLOW = "study"
_UNENDED = TaskRunFilter.model_validate(
    {"state": {"type": {"any_": ["PENDING", "RUNNING", "SCHEDULED"]}}}
)

FlowRunStatus = Literal["queued", "started", "paused", "resuming", "cancelled", "lost"]
"""A flow run is `lost` if it disappeared together with Prefect's database."""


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
