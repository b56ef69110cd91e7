"""What every request passes before any route sees it: the token, and then the size limit.

A browser cannot send the token, so the pages under /reports/ take the UIs' password instead.
"""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mixlab.credentials import UI_USER, basic_authorization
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
    return hashlib.sha256(token.encode()).digest()  # of one length, so timing tells nothing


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
            return await error_response(401, f"The token is missing or wrong. {advice}")(
                scope, receive, send
            )

        declared, body, more = int(headers.get("content-length", 0)), bytearray(), True
        while more and max(declared, len(body)) <= MAX_BYTES:
            if (message := await receive())["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if max(declared, len(body)) > MAX_BYTES:
            advice = "Send the study alone, and name its data by path."
            return await error_response(413, f"A request may have 1 MB. {advice}")(
                scope, receive, send
            )
        whole: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return whole.pop() if whole else await receive()

        return await self.app(scope, replay, send)
