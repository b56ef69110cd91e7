"""The routes of the HTTP API. They only read and write lineage, and the runner does the work."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from mixlab.analysis.results import Results, Status
from mixlab.api.plan_workers import Submission, plan_for
from mixlab.errors import NotFoundError
from mixlab.files import json_digest
from mixlab.lineage import queue
from mixlab.lineage.provenance import trace_lineage
from mixlab.lineage.results import StudySummary, list_studies, read_results

_LINE = r"^[^\x00-\x1f\x7f]*$"
_EXAMPLE = {
    "name": "code-share",
    "sources": {"text": "builtin:prose", "code": "builtin:python"},
    "mixture": {"shares": {"code": 0, "text": "rest"}, "tokens": "20k"},
    "model": {"size": "tiny", "context": 256},
    "train": {"batch": 4},
    "vary": {"mixture.shares.code": [0, 0.5]},
}
_STUDY_BODY = {
    "requestBody": {
        "required": True,
        "description": "A study file: a grid in `vary`, a list in `arms`, or draws in `random`.",
        "content": {
            kind: {
                "schema": {"type": "object", "required": ["sources", "mixture"]},
                "example": _EXAMPLE,
            }
            for kind in ("application/json", "application/yaml")
        },
    }
}


class ErrorBody(BaseModel):
    detail: str
    field: str | None = Field(description="The setting or parameter at fault, as a dotted path.")


class SubmitResponse(BaseModel):
    id: str
    status: Status


class StudyPage(BaseModel):
    studies: list[StudySummary]
    next: str | None = Field(description="The `after` that gives the next page, if there is one.")


def _problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": ErrorBody} for status in statuses}


async def _sent(
    request: Request,
    scale: Annotated[str | None, Query(description="One of the study's `scales`.")] = None,
    folder: Annotated[
        str | None,
        Query(
            pattern=_LINE,
            max_length=1000,
            description="What relative paths start from. By default the first data root.",
        ),
    ] = None,
    name: Annotated[
        str | None, Query(pattern=_LINE, max_length=100, description="For a study that has none.")
    ] = None,
) -> Submission:
    return Submission(await request.body(), scale, folder, name)


Sent = Annotated[Submission, Depends(_sent)]
# The token is checked before routing. Naming it here puts it in the OpenAPI document.
router = APIRouter(
    prefix="/v1",
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses=_problems(401, 404, 422, 503),
)
pages = APIRouter(prefix="/reports", include_in_schema=False)


@router.post(
    "/studies", status_code=202, responses=_problems(409, 413, 429), openapi_extra=_STUDY_BODY
)
async def submit_study(
    sent: Sent,
    request: Request,
    response: Response,
    idempotency_key: Annotated[str | None, Header(max_length=255, pattern=_LINE)] = None,
) -> SubmitResponse:
    """Queues a study. The same study again keeps its id, and resumes if it had stopped."""
    digest = json_digest([hashlib.sha256(sent.body).hexdigest(), *sent[1:]])
    keyed = queue.IdempotentRequest(idempotency_key, digest) if idempotency_key else None
    if not (study_id := await run_in_threadpool(queue.find_earlier_submission, keyed)):
        study_id = await run_in_threadpool(queue.submit, await plan_for(request, sent), keyed)
    response.headers["Location"] = f"/v1/studies/{study_id}"
    found = await run_in_threadpool(read_results, study_id, by_id=True)
    return SubmitResponse(id=study_id, status=found.status)


@router.post("/plans", responses=_problems(413), openapi_extra=_STUDY_BODY)
async def plan(sent: Sent, request: Request) -> dict[str, Any]:
    """Checks a study, and answers as `mixlab plan --json` does. Nothing is run or recorded."""
    planned = await plan_for(request, sent, to_run=False)
    return await run_in_threadpool(planned.to_dict)


@router.get("/studies")
def studies(
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    after: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
    name: Annotated[str | None, Query(pattern=_LINE, description="Only its revisions.")] = None,
) -> StudyPage:
    """Lists every revision of every study, newest first."""
    found = list_studies(limit + 1, after, name)
    last = found[limit - 1].id if len(found) > limit else None
    return StudyPage(studies=found[:limit], next=last)


@router.get("/studies/{id}")
def results(id: str) -> Results:
    """Returns the study's results, as `mixlab results --json` prints them."""
    return read_results(id, by_id=True)


@router.post("/studies/{id}/cancel")
def cancel(id: str) -> Results:
    """Cancels a study. A running one stops within seconds, and an ended one is left as it is."""
    queue.cancel(id)
    return read_results(id, by_id=True)


@pages.get("/{id}")
@router.get(
    "/studies/{id}/report",
    response_class=Response,
    responses={200: {"content": {"text/html": {}}}},
)
def report(id: str) -> HTMLResponse:
    """Returns the report, one self-contained page that is written each time the study ends."""
    found = read_results(id, by_id=True)
    if found.report is None:
        raise NotFoundError(f"The study is {found.status}, and has no report to give.")
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    page = Path(found.report).read_bytes()
    return HTMLResponse(page, headers={"Content-Security-Policy": policy})


@router.get("/lineage/{id:path}")
def lineage(id: str) -> dict[str, Any]:
    """Traces a run's id, a step's key or a source's full address, as `mixlab lineage` does."""
    return trace_lineage(id)
