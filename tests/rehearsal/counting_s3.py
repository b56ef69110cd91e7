"""An S3 on loopback that keeps objects in memory, and records who asked for which bytes.

It has what mixlab uses for small files: no multipart uploads, and one page for each listing.
"""

import hashlib
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

from mixlab.environment import home
from mixlab.storage import s3
from tests.stand_in import StandInServer

BUCKET = "counted"


class Request(NamedTuple):
    node: str
    """The name of the sender's home, once its process has called `name_the_node`."""
    method: str
    key: str
    start: int = 0
    sent: int = 0
    """The bytes of the object that were sent, or for LIST the number of keys."""


class CountingS3(StandInServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.etags, self.requests = {}, {}, []
        self.delay, self.read_only = 0, False
        self.policy = lambda request: None
        """Gives the status and code with which to refuse a request, or None."""
        self.settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "MIXLAB_ARTIFACTS": f"s3://{BUCKET}",
        }

    def put(self, key, data):
        self.etags[key] = f'"{hashlib.md5(data).hexdigest()}"'
        self.objects[key] = data

    def flip(self, key, at):
        """Changes one byte and leaves the ETag, as a failing disk would."""
        data = bytearray(self.objects[key])
        data[at] ^= 1
        self.objects[key] = bytes(data)

    def gets(self, part="", node=None):
        found = (each for each in self.requests if each.method == "GET" and part in each.key)
        return [each for each in found if node in (None, each.node)]

    def fetched(self, part="", node=None):
        """The bytes that were sent of the objects whose keys contain `part`."""
        return sum(each.sent for each in self.gets(part, node))

    def fetched_twice(self, part="", node=None):
        """Of those, the bytes that had been sent before."""
        reached, twice = {}, 0
        for _, _, key, start, sent in sorted(self.gets(part, node), key=lambda each: each.start):
            twice += max(0, min(reached.get(key, 0), start + sent) - start)
            reached[key] = max(reached.get(key, 0), start + sent)
        return twice


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    @property
    def key(self):
        return unquote(urlsplit(self.path).path).removeprefix(f"/{BUCKET}").removeprefix("/")

    def record(self, method, start=0, sent=0):
        node = self.headers.get("X-Node", "")
        self.server.requests.append(Request(node, method, self.key, start, sent))

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, code):
        self.record(self.command)
        self.answer(status, f"<Error><Code>{code}</Code></Error>".encode())

    def parse_request(self):
        if not super().parse_request():
            return False
        if refusal := self.server.policy(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.refuse(*refusal)
        return not refusal

    def do_HEAD(self):
        if self.key not in self.server.objects:
            return self.refuse(404, "NoSuchKey")
        self.record("HEAD")
        return self.answer(200, self.server.objects[self.key], ETag=self.server.etags[self.key])

    def do_GET(self):
        if not self.key:
            return self.list_keys(parse_qs(urlsplit(self.path).query).get("prefix", [""])[0])
        time.sleep(self.server.delay)
        if (data := self.server.objects.get(self.key)) is None:
            return self.refuse(404, "NoSuchKey")
        if self.headers.get("If-Match", etag := self.server.etags[self.key]) != etag:
            return self.refuse(412, "PreconditionFailed")
        start, status = 0, 200
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            if (start := int(asked[1])) >= len(data):
                return self.refuse(416, "InvalidRange")
            data, status = data[start : int(asked[2] or len(data)) + 1], 206
        self.record("GET", start, len(data))
        return self.answer(status, data, ETag=etag)

    def list_keys(self, prefix):
        found = [
            f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size>"
            f"<ETag>{self.server.etags[key]}</ETag></Contents>"
            for key, data in self.server.objects.copy().items()
            if key.startswith(prefix)
        ]
        self.record("LIST", sent=len(found))
        self.answer(200, f"<ListBucketResult>{''.join(sorted(found))}</ListBucketResult>".encode())

    def do_PUT(self):
        data, body = self.rfile.read(int(self.headers["Content-Length"])), b""
        if self.server.read_only:
            return self.refuse(403, "AccessDenied")
        if self.headers["If-None-Match"] and self.key in self.server.objects:
            return self.refuse(412, "PreconditionFailed")
        if source := self.headers["x-amz-copy-source"]:
            data = self.server.objects[unquote(source).removeprefix(f"{BUCKET}/")]
            body = b"<CopyObjectResult></CopyObjectResult>"
        self.server.put(self.key, data)
        self.record("PUT")
        return self.answer(200, body)

    def do_DELETE(self):
        self.server.objects.pop(self.key, None)
        self.record("DELETE")
        self.answer(204)


def name_the_node():
    """From now on, the requests of this process and its forks say which home they come from."""

    def add_header(request, **_):
        request.headers["X-Node"] = home().name

    s3.request("", lambda client: client.meta.events.register("before-send", add_header))


@contextmanager
def counting_s3():
    """Starts one, and names it as the store of artifacts."""
    with CountingS3() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name, value in server.settings.items():
            patch.setenv(name, value)
        try:
            yield server
        finally:
            server.shutdown()
