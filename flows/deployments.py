"""Offers the forms as Prefect deployments, and moves their flow runs into the queue when due.

A flow run brings only a form's values. Nothing that it or its deployment names is ever loaded.
"""

import inspect
from contextlib import suppress
from datetime import UTC, datetime
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.exceptions import ObjectNotFound
from prefect.utilities.callables import parameter_schema
from pydantic import ValidationError, validate_call

from mixlab.errors import MixlabError, UnavailableError
from mixlab.flows.flow_runs import FLOW, mark_queued, refuse
from mixlab.flows.forms import FORMS
from mixlab.redaction import describe
from mixlab.study import queue


def register() -> dict[UUID, str]:
    """Returns the forms' names by deployment. What people have set on one is carried over."""
    found = {}
    with get_client(sync_client=True) as client:
        flow_id = client.create_flow_from_name(FLOW)
        for name, form in FORMS.items():
            earlier = None
            with suppress(ObjectNotFound):
                earlier = client.read_deployment_by_name(f"{FLOW}/{name}")
            fields = inspect.signature(form).parameters.values()
            values = {field.name: field.default for field in fields if field.default != field.empty}
            deployment = client.create_deployment(
                flow_id,
                name,
                description=inspect.getdoc(form),
                parameter_openapi_schema=parameter_schema(form).model_dump_for_openapi(),
                enforce_parameter_schema=True,
                parameters=values | (earlier.parameters if earlier else {}),
                paused=earlier.paused if earlier else False,
                tags=earlier.tags if earlier else ["mixlab"],
                schedules=[
                    DeploymentScheduleCreate(
                        **each.model_dump(include={"schedule", "active", "parameters", "slug"})
                    )
                    for each in (earlier.schedules if earlier else [])
                ],
            )
            found[deployment] = name
    return found


def take_in(deployments: dict[UUID, str]) -> None:
    """While the queue is full, flow runs stay scheduled. Asking also shows them as ready."""
    with get_client(sync_client=True) as client:
        due = client.get_scheduled_flow_runs_for_deployments([*deployments], datetime.now(UTC))
    for flow_run in due:
        identity, form = str(flow_run.id), FORMS[deployments[flow_run.deployment_id or UUID(int=0)]]
        try:
            if identity not in (job.flow_run_id for job in queue.jobs()):
                if not queue.room():
                    return
                queue.submit(validate_call(form)(**flow_run.parameters), flow_run_id=identity)
                mark_queued(identity)
        except (UnavailableError, queue.QueueFullError):
            return
        except ValidationError as error:  # Prefect's API checks no more than the JSON Schema
            problem = error.errors()[0]
            refuse(identity, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.")
        except (MixlabError, ValueError, OSError) as error:
            refuse(identity, describe(error))
