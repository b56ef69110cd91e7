"""Sends a stored file, or one range of it, a chunk at a time.

Starlette's FileResponse does the same for a file on disk, but not for one in S3. A download holds
one chunk in memory, and a thread only while it reads that chunk.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from typing import TypeVar

import anyio
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send
from werkzeug.http import parse_range_header

from mixlab.steps.models.checkpoint_listing import FileSource, digest_of
from mixlab.storage.checksums import has_table

T = TypeVar("T")
Read = Callable[[int, int], bytes]

BINARY = "application/octet-stream"
CHUNK_BYTES = 4 << 20
_READERS = anyio.CapacityLimiter(8)
"""Downloads have threads of their own, so that slow storage leaves other requests theirs."""


async def _in_thread(work: Callable[[], T]) -> T:
    return await anyio.to_thread.run_sync(work, limiter=_READERS)


def _open(file: FileSource, stack: ExitStack) -> tuple[int, Read]:
    """Return the file's size, and a function that reads a range and raises if it is damaged."""
    if isinstance(file, bytes):
        return len(file), lambda start, end: file[start:end]
    opened = stack.enter_context(file.made.only([file.name]).open_ranges())[file.name]
    if not has_table(file.name):  # Only the digest of the whole file can verify it.
        opened.download()
    return opened.size, opened.read


def _asked_range(request: Request, etag: str, size: int) -> tuple[int, int] | None:
    """Return the range to send, or None for the whole file. A range beyond the file is empty."""
    asked = parse_range_header(request.headers.get("Range"))
    is_simple = asked is not None and asked.units == "bytes" and len(asked.ranges) == 1
    if not (asked and is_simple) or request.headers.get("If-Range", etag) != etag:
        return None
    start, end, _ = slice(*asked.ranges[0]).indices(size)
    return start, end


class FileStream(Response):
    media_type = BINARY

    def __init__(self, file: FileSource) -> None:
        super().__init__()
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stack = ExitStack()
        try:
            size, read = await _in_thread(lambda: _open(self._file, stack))
            answer = await self._answer(Request(scope), size, read)
            await answer(scope, receive, send)
        finally:
            with anyio.CancelScope(shield=True):
                await _in_thread(stack.close)

    async def _answer(self, request: Request, size: int, read: Read) -> Response:
        etag = f'"{digest_of(self._file)}"'
        headers = {"ETag": etag, "Accept-Ranges": "bytes", "X-Content-Type-Options": "nosniff"}
        start, end = (part := _asked_range(request, etag, size)) or (0, size)
        if part and start >= end:
            return Response(status_code=416, headers=headers | {"Content-Range": f"bytes */{size}"})
        if part:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        headers["Content-Length"], status = str(end - start), 206 if part else 200
        if request.method == "HEAD":
            return Response(None, status, headers, BINARY)

        async def chunk(at: int) -> bytes:
            return await _in_thread(lambda: read(at, min(at + CHUNK_BYTES, end)))

        async def chunks(first: bytes) -> AsyncIterator[bytes]:
            yield first
            del first
            for at in range(start + CHUNK_BYTES, end, CHUNK_BYTES):
                yield await chunk(at)

        # Later damage can only break the connection. The client resumes there, and is then told.
        return StreamingResponse(chunks(await chunk(start)), status, headers, BINARY)
