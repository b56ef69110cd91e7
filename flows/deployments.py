"""Register the forms as Prefect deployments, and add their due flow runs to mixlab's queue.

Only a flow run's parameters are read. Code that it or its deployment names is never loaded.
"""

import inspect
import logging
import textwrap
from collections.abc import Collection
from datetime import UTC, datetime
from functools import partial
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter
from prefect.client.schemas.objects import ConcurrencyLimitStrategy, FlowRun
from prefect.client.schemas.responses import DeploymentResponse, FlowRunResponse
from prefect.states import Cancelled, Failed, Scheduled
from prefect.utilities.callables import parameter_schema

from mixlab.errors import UnavailableError
from mixlab.flows.flow_runs import (
    FLOW,
    FlowRunMonitor,
    id_filter,
    log_line,
    mark_queued,
    prefect_client,
    queued_state,
    set_waiting_state,
    write_log,
)
from mixlab.flows.forms import FORMS, plan_form
from mixlab.lineage import queue
from mixlab.redaction import describe

_OWN = "mixlab "
"""This prefix of an idempotency key marks a flow run that mixlab created without a form."""
_REFUSED = " Refused: "


def _find(client: SyncPrefectClient, name: str) -> DeploymentResponse | None:
    """Return the deployment with this name, or None if there is none.

    It uses a search and not a GET, so that a proxy's 404 is not mistaken for a missing deployment.
    """
    found = client.read_deployments(
        flow_filter=FlowFilter.model_validate({"name": {"any_": [FLOW]}}),
        deployment_filter=DeploymentFilter.model_validate({"name": {"any_": [name]}}),
    )
    return next(iter(found), None)


def _deploy(client: SyncPrefectClient, name: str) -> UUID:
    """Create or update a form's deployment, and keep the settings that users have changed."""
    form, earlier = FORMS[name], _find(client, name)
    fields = inspect.signature(form).parameters.values()
    values = {field.name: field.default for field in fields if field.default != field.empty}
    limit = earlier and earlier.global_concurrency_limit
    return client.create_deployment(
        client.create_flow_from_name(FLOW),
        name,
        description=inspect.getdoc(form),
        parameter_openapi_schema=parameter_schema(form).model_dump_for_openapi(),
        enforce_parameter_schema=True,
        parameters=values | (earlier.parameters if earlier else {}),
        paused=earlier.paused if earlier else False,
        tags=earlier.tags if earlier else ["mixlab"],
        concurrency_limit=limit.limit if limit else None,
        concurrency_options=earlier.concurrency_options if earlier else None,
        schedules=[
            DeploymentScheduleCreate(
                **each.model_dump(include={"schedule", "active", "parameters", "slug"})
            )
            for each in (earlier.schedules if earlier else [])
        ],
    )


def register() -> dict[UUID, str]:
    """Deploy every form, and return the forms' names by deployment id."""
    with prefect_client() as client:
        return {_deploy(client, name): name for name in FORMS}


def create_flow_run(study_id: str, title: str, key: str) -> FlowRun:
    """Create a flow run for a study that no form started. The same key returns the same run.

    The flow run belongs to `run-study`, because Prefect offers Cancel and Pause only for the runs
    of a deployment.
    """
    with prefect_client() as client:
        deployment = _find(client, "run-study")
        return client.create_flow_run_from_deployment(
            deployment.id if deployment else _deploy(client, "run-study"),
            parameters={"study": study_id, "scale": ""},
            state=queued_state(),
            name=title,
            idempotency_key=f"{_OWN}{study_id} {key}",
        )


class DeploymentPoller:
    """Polls the deployments for flow runs that are due, and submits them to the queue."""

    def __init__(self, monitor: FlowRunMonitor) -> None:
        self._monitor, self._backoff, self._forms = monitor, queue.SourceBackoff(), register()

    def enqueue_due_runs(self) -> None:
        """Submit the due flow runs to the queue. They stay scheduled while the queue is full.

        The poll also makes Prefect show the deployments as ready.
        """
        self._forms = self._forms or register()
        try:
            with prefect_client() as client:
                due = client.get_scheduled_flow_runs_for_deployments(
                    [*self._forms], datetime.now(UTC)
                )
        except UnavailableError:
            self._forms = {}  # Prefect may restart without the deployments.
            raise
        for flow_run in due:
            in_queue = [job.flow_run_id for job in queue.jobs() if job.flow_run_id]
            # The process that paused a flow run also resumes it, and may be a `mixlab run`.
            if str(flow_run.id) in in_queue or flow_run.state_name == "Resuming":
                continue
            if not queue.free_slots():
                return
            if self._backoff.is_due(flow_run.id) and _has_slot(flow_run, in_queue):
                self._enqueue(flow_run)

    def _enqueue(self, flow_run: FlowRunResponse) -> None:
        assert flow_run.deployment_id
        identity, form = str(flow_run.id), self._forms[flow_run.deployment_id]
        try:
            plan = self._backoff.plan(flow_run.id, partial(plan_form, form, flow_run.parameters))
            self._monitor.remember(flow_run)
            queue.submit(plan, flow_run_id=identity)
        except queue.SourceUnavailableError as error:
            _keep_scheduled(flow_run, "AwaitingRetry", describe(error))
        except queue.QueueFullError:
            return
        except UnavailableError:
            raise
        except Exception as error:
            _refuse(flow_run, describe(error))
        else:
            mark_queued(identity)
            _rename(flow_run, "")  # Remove the reason of an earlier refusal from the name.


def _rename(flow_run: FlowRunResponse, why: str) -> None:
    if (name := why + flow_run.name.rpartition(_REFUSED)[2]) != flow_run.name:
        with prefect_client() as client:
            client.set_flow_run_name(flow_run.id, name)


def _refuse(flow_run: FlowRunResponse, why: str) -> None:
    """Fail the flow run, and put the reason in its name and its log.

    Prefect's page shows those two first, and hides the state's message.
    """
    _rename(flow_run, textwrap.shorten(why, 240, placeholder=" ...") + _REFUSED)
    write_log([log_line(str(flow_run.id), why, logging.ERROR)])
    set_waiting_state(str(flow_run.id), Failed(message=why))


def _keep_scheduled(flow_run: FlowRunResponse, name: str, why: str) -> None:
    if flow_run.state_name != name:
        write_log([log_line(str(flow_run.id), why, logging.WARNING)])
        due = flow_run.next_scheduled_start_time
        set_waiting_state(str(flow_run.id), Scheduled(scheduled_time=due, name=name, message=why))


def _has_slot(flow_run: FlowRunResponse, in_queue: Collection[str]) -> bool:
    """Return whether the deployment's concurrency limit lets this flow run enter the queue.

    Prefect's own slots are not used. They are leases, which expire in a long queue and are lost in
    a restart, after which Prefect cancels the flow run or never frees the slot.
    """
    assert flow_run.deployment_id
    with prefect_client() as client:
        deployment = client.read_deployment(flow_run.deployment_id)
        if not ((limit := deployment.global_concurrency_limit) and limit.active):
            return True
        others = client.read_flow_runs(flow_run_filter=id_filter(*in_queue)) if in_queue else []
    taken = sum(
        other.deployment_id == deployment.id and not (other.idempotency_key or "").startswith(_OWN)
        for other in others
    )
    if taken < limit.limit:
        return True
    why = f"The deployment has reached its concurrency limit of {limit.limit}."
    options = deployment.concurrency_options
    if options and options.collision_strategy == ConcurrencyLimitStrategy.CANCEL_NEW:
        write_log([log_line(str(flow_run.id), why, logging.WARNING)])
        set_waiting_state(str(flow_run.id), Cancelled(message=why))
    else:
        _keep_scheduled(flow_run, "AwaitingConcurrencySlot", why)
    return False
