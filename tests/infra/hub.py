"""A Hugging Face Hub on loopback, since the real one needs an account and never fails on demand."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

from tests.stand_in import StandInServer

ADDRESS = "hf://datasets/lab/gated/text.jsonl"
COMMIT = "a" * 40
STALL = "stall"
_PAGE = 3


class Hub(StandInServer):
    """Every repository has these files, at each of `revisions`."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.revisions = files, {"main", COMMIT}
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.paths, self.sent, self.closing = [], 0, threading.Event()
        self.fault = lambda request: None
        """Gives STALL, or the status with which to refuse a request, or None."""

    def entry(self, path):
        if (data := self.files.get(path)) is None:
            return {"type": "directory", "path": path, "oid": "d" * 40}
        found = {"type": "file", "path": path, "size": len(data)}
        large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1}
        is_large = not path.endswith((".json", ".md"))
        return (
            found | {"oid": hashlib.sha1(data).hexdigest()} | ({"lfs": large} if is_large else {})
        )


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body)
            with suppress(ConnectionError):
                self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.paths.append(self.path)
        if (fault := hub.fault(self)) == STALL:
            return hub.closing.wait()
        if fault:
            return self.answer(fault)
        asked = re.search(r"/(revision|tree|resolve)/([^/]+)/?(.*)", url.path)
        what, revision, path = map(unquote, asked.groups()) if asked else ("revision", "main", "")
        if revision not in hub.revisions:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if what == "revision":
            return self.answer(200, json.dumps({"id": "lab/any", "sha": COMMIT}).encode())
        return self.tree(path, url) if what == "tree" else self.file(path)

    do_HEAD = do_GET

    def tree(self, folder, url):
        query, prefix = parse_qs(url.query), f"{folder}/".lstrip("/")
        names = [name.removeprefix(prefix) for name in self.server.files if name.startswith(prefix)]
        if not names:
            return self.answer(404, X_Error_Code="EntryNotFound")
        if query["recursive"][0].lower() != "true":
            names = [name.partition("/")[0] for name in names]
        names, start = sorted(set(names)), int(query.get("cursor", [0])[0])
        page = [self.server.entry(prefix + name) for name in names[start : start + _PAGE]]
        rest = f"{url.path}?recursive={query['recursive'][0]}&cursor={start + _PAGE}"
        more = {"Link": f'<{self.server.url}{rest}>; rel="next"'} if names[start + _PAGE :] else {}
        return self.answer(200, json.dumps(page).encode(), **more)

    def file(self, path):
        if (data := self.server.files.get(path)) is None:
            return self.answer(404, X_Error_Code="EntryNotFound")
        if asked := self.headers["Range"]:
            first, last = map(int, re.findall(r"\d+", asked))
            return self.answer(206, data[first : last + 1])
        entry = self.server.entry(path)
        return self.answer(200, data, ETag=entry.get("lfs", entry)["oid"], X_Repo_Commit=COMMIT)


@contextmanager
def serving(files):
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


@contextmanager
def gated_hub(data, tokens):
    """Yields the Hub's address, and the set of the tokens with which its file has been read."""
    readers = set()

    def check_token(request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token in tokens and "/resolve/" in request.path:
            readers.add(token)
        return None if token in tokens else 403

    with serving({"text.jsonl": data}) as hub:
        hub.fault = check_token
        yield hub.url, readers
