"""Build the FastAPI application, which checks each request's token and size before routing it.

A browser cannot send the token, so the pages under /reports/ take the UIs' password instead.
"""

import hashlib
import hmac
import threading
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mixlab.api import file_routes
from mixlab.api.routes import pages, router
from mixlab.api.schemas.study import study_schemas
from mixlab.credentials import UI_USER, basic_authorization
from mixlab.errors import InputError, MixlabError, NotFoundError
from mixlab.lineage.queue import KeyReusedError, QueueFullError
from mixlab.redaction import describe
from mixlab.storage.ranges import DamagedError
from mixlab.study.parsing import MAX_BYTES

_ASK_FOR_PASSWORD = PlainTextResponse(
    f"Sign in as {UI_USER}, with the password of the Prefect and MLflow UIs.",
    401,
    {"WWW-Authenticate": 'Basic realm="mixlab"'},
)


def error_response(status: int, detail: str, field: str | None = None) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "60"}}.get(status)
    # What a client sent may be quoted here, and need not be valid Unicode.
    safe = [text and text.encode(errors="replace").decode() for text in (detail, field)]
    return JSONResponse(dict(zip(("detail", "field"), safe, strict=True)), status, headers)


def _digest(token: str) -> bytes:
    # Digests have equal lengths, so timing reveals nothing.
    return hashlib.sha256(token.encode()).digest()


class RequestChecks:
    def __init__(self, app: ASGIApp, token: str, password: str | None) -> None:
        self.app, self.expected = app, _digest(token)
        self.of_browser = _digest(basic_authorization(password)) if password else b""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"], scope["path"]) == ("GET", "/healthz"):
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("authorization", "")
        scheme, _, token = given.partition(" ")
        right = hmac.compare_digest(_digest(token.strip()), self.expected)
        right &= scheme.lower() == "bearer"
        if not right and scope["method"] == "GET" and scope["path"].startswith("/reports/"):
            if not hmac.compare_digest(_digest(given), self.of_browser):
                return await _ASK_FOR_PASSWORD(scope, receive, send)
        elif not right:
            advice = "Send the header `Authorization: Bearer $MIXLAB_API_TOKEN`."
            refusal = error_response(401, f"The token is missing or wrong. {advice}")
            return await refusal(scope, receive, send)

        declared, body, more = int(headers.get("content-length", 0)), bytearray(), True
        while more and max(declared, len(body)) <= MAX_BYTES:
            if (message := await receive())["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if max(declared, len(body)) > MAX_BYTES:
            detail = "A request may have 1 MB. Send the study alone, and name its data by path."
            return await error_response(413, detail)(scope, receive, send)
        whole: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return whole.pop() if whole else await receive()

        return await self.app(scope, replay, send)


_STATUSES = {
    NotFoundError: 404,
    InputError: 422,
    KeyReusedError: 409,
    DamagedError: 410,
    QueueFullError: 429,
}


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


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the schemas of a study, which the routes take as text and so cannot declare."""
        document = super().openapi()
        document["components"]["schemas"] |= study_schemas()
        return document


def create_app(
    token: str, password: str | None = None, stopping: threading.Event | None = None
) -> FastAPI:
    """Create the application.

    A browser can open the reports with `password`, that of the UIs. `stopping` ends the event
    streams, which would otherwise hold up the server's exit.
    """
    # The interactive pages are off, because they load their scripts from other hosts.
    app = _Application(title="mixlab", version=version("mixlab"), docs_url=None, redoc_url=None)
    app.state.stopping = stopping or threading.Event()
    app.add_middleware(RequestChecks, token=token, password=password)
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=499))
    app.add_exception_handler(MixlabError, _known)
    app.add_exception_handler(OSError, _known)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.include_router(router)
    app.include_router(file_routes.router)
    app.include_router(pages)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        """Says that the server is up, and needs no token. `mixlab doctor` checks the rest."""
        return {"status": "ok"}

    return app
