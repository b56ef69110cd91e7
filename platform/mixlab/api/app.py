"""The application: the routes, behind the guards, with every known failure given its status."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.responses import JSONResponse

from mixlab.api.guards import Guards, refusal
from mixlab.api.routes import router
from mixlab.errors import InputError, MixlabError, NotFoundError
from mixlab.redaction import describe
from mixlab.study.queue import KeyReusedError, QueueFullError

_STATUSES = {NotFoundError: 404, InputError: 422, KeyReusedError: 409, QueueFullError: 429}


def _known(_: Request, error: Exception) -> JSONResponse:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 503)
    field = "Idempotency-Key" if status == 409 else getattr(error, "field", None)
    return refusal(status, describe(error), field)


def _invalid(_: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"][1:]))
    return refusal(422, f"{field}: {first['msg']}.", field)


def create_app(token: str) -> FastAPI:
    # The interactive pages are off, because they load their scripts from other hosts.
    app = FastAPI(title="mixlab", version=version("mixlab"), docs_url=None, redoc_url=None)
    app.add_middleware(Guards, token=token)
    app.add_exception_handler(MixlabError, _known)
    app.add_exception_handler(OSError, _known)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.include_router(router)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        """Says that the server is up, and needs no token. `mixlab doctor` checks the rest."""
        return {"status": "ok"}

    return app
