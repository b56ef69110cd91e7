"""The routes of the HTTP API. They only read and write lineage, and the runner does the work."""

import hashlib
import time
from collections.abc import AsyncIterable
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from fastapi.sse import EventSourceResponse
from pydantic import BaseModel, Field
from pydantic_core import to_json

from mixlab.analysis.results import Results, Status
from mixlab.api.events import StudyWatch, watch_of
from mixlab.api.plan_workers import Submission, plan_for
from mixlab.api.routing import LINE, api_router, problems
from mixlab.api.schemas.overview import DataRoots, StudyList, StudyProgress
from mixlab.api.schemas.plan import PlanDocument
from mixlab.api.schemas.study import STUDY_BODY
from mixlab.data.sources.allowed_paths import AllowedPaths
from mixlab.data.sources.locations import BUILTIN_SOURCES
from mixlab.errors import NotFoundError
from mixlab.files import json_digest
from mixlab.lineage import queue
from mixlab.lineage.db.database import transaction
from mixlab.lineage.overview.records import Records, StudyRef
from mixlab.lineage.provenance import trace_lineage
from mixlab.lineage.results import StudySummary, list_studies, read_results, study_by_id
from mixlab.remote.excerpt import read_excerpt
from mixlab.remote.messages import StudyEvent

_STUDY_BODY = {"requestBody": STUDY_BODY}


class SubmitResponse(BaseModel):
    id: str
    status: Status


class StudyPage(BaseModel):
    studies: list[StudySummary]
    next: str | None = Field(description="The `after` that gives the next page, if there is one.")


async def _sent(
    request: Request,
    scale: Annotated[str | None, Query(description="One of the study's `scales`.")] = None,
    folder: Annotated[
        str | None,
        Query(
            pattern=LINE,
            max_length=1000,
            description="What relative paths start from. By default the first data root.",
        ),
    ] = None,
    name: Annotated[
        str | None, Query(pattern=LINE, max_length=100, description="For a study that has none.")
    ] = None,
) -> Submission:
    return Submission(await request.body(), scale, folder, name)


Sent = Annotated[Submission, Depends(_sent)]
router = api_router()
pages = APIRouter(prefix="/reports", include_in_schema=False)


@router.post(
    "/studies", status_code=202, responses=problems(409, 413, 429), openapi_extra=_STUDY_BODY
)
async def submit_study(
    sent: Sent,
    request: Request,
    response: Response,
    idempotency_key: Annotated[str | None, Header(max_length=255, pattern=LINE)] = None,
) -> SubmitResponse:
    """Queues a study. The same study again keeps its id, and resumes if it had stopped."""
    digest = json_digest([hashlib.sha256(sent.body).hexdigest(), *sent[1:]])
    keyed = queue.IdempotentRequest(idempotency_key, digest) if idempotency_key else None
    if not (study_id := await run_in_threadpool(queue.find_earlier_submission, keyed)):
        study_id = await run_in_threadpool(queue.submit, await plan_for(request, sent), keyed)
    response.headers["Location"] = f"/v1/studies/{study_id}"
    found = await run_in_threadpool(read_results, study_id, by_id=True)
    return SubmitResponse(id=study_id, status=found.status)


@router.post(
    "/plans",
    responses={200: {"model": PlanDocument}, **problems(413)},
    response_model=None,
    openapi_extra=_STUDY_BODY,
)
async def plan(sent: Sent, request: Request) -> dict[str, Any]:
    """Checks a study, and answers as `mixlab plan --json` does. Nothing is run or recorded."""
    planned = await plan_for(request, sent, to_run=False)
    return await run_in_threadpool(planned.to_dict)


@router.get("/studies")
def studies(
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    after: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
    name: Annotated[str | None, Query(pattern=LINE, description="Only its revisions.")] = None,
) -> StudyPage:
    """Lists every revision of every study, newest first."""
    found = list_studies(limit + 1, after, name)
    last = found[limit - 1].id if len(found) > limit else None
    return StudyPage(studies=found[:limit], next=last)


def _known_id(study_id: str) -> str:
    with transaction(write=False) as session:
        return study_by_id(session, study_id).id


@router.get("/overview", responses={200: {"model": StudyList}}, response_model=None)
def overview(
    study: Annotated[str | None, Query(description="An id, to list its study's revisions.")] = None,
) -> dict[str, Any]:
    """Lists each study's latest revision with its finished runs, as `mixlab list --json` does."""
    return {"studies": Records().revisions(None if study is None else _known_id(study))}


@router.get("/lookup")
def lookup(
    name: Annotated[
        str | None,
        Query(pattern=LINE, description="NAME, NAME@REVISION or an id. The default is what runs."),
    ] = None,
    folder: Annotated[
        str, Query(pattern=LINE, description="It decides between unrelated studies of one name.")
    ] = "",
) -> StudyRef:
    """Finds the revision that a name stands for, as the commands do."""
    return Records().find_named(name, Path(folder))


@router.get("/data-roots")
def data_roots() -> DataRoots:
    """Lists the places that a submitted study may read, but not what is in them."""
    roots = AllowedPaths.from_environment()
    return DataRoots(roots=[*map(str, roots.folders), *roots.prefixes], builtin=[*BUILTIN_SOURCES])


@router.get("/studies/{id}")
def results(id: str) -> Results:
    """Returns the study's results, as `mixlab results --json` prints them."""
    return read_results(id, by_id=True)


async def _first_event(id: str) -> tuple[StudyWatch, StudyEvent]:
    """Read the state before the stream starts, while an error can still have its own status."""
    watch = watch_of(id)
    return watch, await watch.state_after(time.monotonic())


@router.get("/studies/{id}/events", response_class=EventSourceResponse)
async def events(
    first: Annotated[tuple[StudyWatch, StudyEvent], Depends(_first_event)], request: Request
) -> AsyncIterable[StudyEvent]:
    """Sends the study's state now and at each change, as server-sent events, until it has ended.

    If the stream stops before an event that has `ended`, connect again.
    """
    watch, state = first
    async for event in watch.follow(state, request.app.state.stopping):
        yield event


@router.get("/studies/{id}/status", responses={200: {"model": StudyProgress}}, response_model=None)
def status(id: str) -> dict[str, Any]:
    """Returns each run's step and loss, and the time left, as `mixlab status --json` does."""
    return Records().status(_known_id(id))


@router.get("/studies/{id}/record")
def record(id: str) -> Response:
    """Returns the study's rows of the lineage database, from which mixlab's commands work.

    The form follows the database's schema, and so may change with any release.
    """
    return Response(to_json(read_excerpt(id)), media_type="application/json")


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
