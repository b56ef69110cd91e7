"""What every request passes before any route sees it: the token, and then the size limit."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mixlab.study.document import MAX_BYTES


def refusal(status: int, detail: str, field: str | None = None) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "60"}}.get(status)
    # What a client sent may be quoted here, and need not be valid Unicode.
    safe = [text and text.encode(errors="replace").decode() for text in (detail, field)]
    return JSONResponse(dict(zip(("detail", "field"), safe, strict=True)), status, headers)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()  # of one length, so timing tells nothing


class Guards:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self.expected = app, _digest(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"], scope["path"]) == ("GET", "/healthz"):
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(_digest(token.strip()), self.expected)
        if not right or scheme.lower() != "bearer":
            advice = "Send the header `Authorization: Bearer $MIXLAB_API_TOKEN`."
            return await refusal(401, f"The token is missing or wrong. {advice}")(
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
            return await refusal(413, f"A request may have 1 MB. {advice}")(scope, receive, send)
        whole: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return whole.pop() if whole else await receive()

        return await self.app(scope, replay, send)
