"""The application: the routes, behind the guards, with every known failure given its status."""

from importlib.metadata import version

import anyio
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, PlainTextResponse, Response

from mixlab.api.middleware import RequestChecks, error_response
from mixlab.api.plan_workers import MAX_PLANNERS
from mixlab.api.routes import pages, router
from mixlab.errors import InputError, MixlabError, NotFoundError
from mixlab.lineage.queue import KeyReusedError, QueueFullError
from mixlab.redaction import describe

_STATUSES = {NotFoundError: 404, InputError: 422, KeyReusedError: 409, QueueFullError: 429}


def _known(request: Request, error: Exception) -> Response:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 503)
    if request.url.path.startswith(pages.prefix):
        return PlainTextResponse(describe(error), status, {"X-Content-Type-Options": "nosniff"})
    field = "Idempotency-Key" if status == 409 else getattr(error, "field", None)
    return error_response(status, describe(error), field)


def _invalid(_: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"][1:]))
    return error_response(422, f"{field}: {first['msg']}.", field)


def create_app(token: str, password: str | None = None) -> FastAPI:
    """`password` is that of the UIs, with which a browser may open the reports."""
    # The interactive pages are off, because they load their scripts from other hosts.
    app = FastAPI(title="mixlab", version=version("mixlab"), docs_url=None, redoc_url=None)
    app.add_middleware(RequestChecks, token=token, password=password)
    app.state.planners = anyio.CapacityLimiter(MAX_PLANNERS)
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=499))
    app.add_exception_handler(MixlabError, _known)
    app.add_exception_handler(OSError, _known)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.include_router(router)
    app.include_router(pages)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        """Says that the server is up, and needs no token. `mixlab doctor` checks the rest."""
        return {"status": "ok"}

    return app
