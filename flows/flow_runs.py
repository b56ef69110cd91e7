"""Prefect's flow runs, seen from outside the flow: their links, requests, logs and endings."""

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
"""`lost` is a flow run that went with Prefect's database."""


def prefect_ui() -> str:
    return without_credentials(get_current_settings().ui_url or "")


def flow_run_url(flow_run: str) -> str:
    """A server has its current UI under /v2, and redirects only its front page there."""
    ui = prefect_ui()
    current = ui if ui.endswith("/v2") or "/account/" in ui else f"{ui}/v2"
    return f"{current}/runs/flow-run/{flow_run}"


def require_prefect() -> None:
    with prefect_client() as client:
        client.hello()


def id_filter(*flow_runs: str) -> FlowRunFilter:
    return FlowRunFilter.model_validate({"id": {"any_": flow_runs}})


def _read(client: SyncPrefectClient, flow_run: str) -> FlowRun | None:
    """A search finds nothing where a GET says 404, which any proxy on the way can say too."""
    return next(iter(client.read_flow_runs(flow_run_filter=id_filter(flow_run))), None)


def _standing(state: State[object] | None) -> FlowRunStatus:
    if state is None or state.is_pending():
        return "queued"
    if state.is_cancelling() or state.is_cancelled():
        return "cancelled"
    # The Pause dialog promises to resume after its timeout, though the server then says Failed.
    if state.is_paused():
        until = state.state_details.pause_timeout
        return "resuming" if until and until < datetime.now(UTC) else "paused"
    if state.is_failed() and "never resumed" in (state.message or ""):
        return "resuming"
    return "resuming" if state.name == "Resuming" else "started"


class FlowRunMonitor:
    """Reads what people have asked of flow runs. Deleting one cancels it.

    A flow run was deleted only if its flow is still there, so the watch remembers each one's flow.
    """

    def __init__(self) -> None:
        self._flows: dict[str, UUID] = {}

    def remember(self, flow_run: FlowRun | FlowRunResponse) -> None:
        self._flows[str(flow_run.id)] = flow_run.flow_id

    def forget(self, flow_run: str) -> None:
        self._flows.pop(flow_run, None)

    def status(self, flow_run: str) -> FlowRunStatus:
        with prefect_client() as client:
            return self._standing(client, flow_run, None)

    def statuses(self, flow_runs: Collection[str]) -> dict[str, FlowRunStatus]:
        """With one request for a whole queue."""
        if not flow_runs:
            return {}
        with prefect_client() as client:
            found = {
                str(r.id): r for r in client.read_flow_runs(flow_run_filter=id_filter(*flow_runs))
            }
            return {each: self._standing(client, each, found.get(each)) for each in flow_runs}

    def _standing(
        self, client: SyncPrefectClient, flow_run: str, found: FlowRun | None
    ) -> FlowRunStatus:
        if found := found or _read(client, flow_run):
            self.remember(found)
            return _standing(found.state)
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
    """What someone has asked for meanwhile stays."""
    with prefect_client() as client:
        found = _read(client, flow_run)
        if found and _standing(found.state) not in ("cancelled", "paused"):
            client.set_flow_run_state(flow_run, state, force=True)


def queued_state() -> State[None]:
    return Pending(name="Queued")


def end_tasks(flow_run: str, status: str, message: str | None) -> None:
    state = Cancelled if status == "cancelled" else Crashed
    with prefect_client() as client:
        while tasks := client.read_task_runs(
            flow_run_filter=id_filter(flow_run), task_run_filter=_UNENDED
        ):
            for task in tasks:
                client.set_task_run_state(task.id, state(message=message), force=True)


def end_flow_run(flow_run: str, status: str, message: str | None) -> None:
    """Ends whatever of it has not ended, as suits the study's status."""
    end_tasks(flow_run, status, message)
    with prefect_client() as client:
        found = _read(client, flow_run)
        if found is None or (found.state and found.state.is_final()):
            return
        if message:
            client.create_logs([log_line(flow_run, message, logging.ERROR)])
        state = {"finished": Completed, "cancelled": Cancelled}.get(status, Crashed)
        client.set_flow_run_state(flow_run, state(message=message), force=True)
