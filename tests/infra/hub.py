"""A Hugging Face Hub on loopback with one gated data set, since the real one needs an account."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ADDRESS = "hf://datasets/lab/gated/text.jsonl"


@contextmanager
def gated_hub(data, tokens):
    """Yields the Hub's address, and the set of the tokens with which its file has been read."""
    readers, digest = set(), hashlib.sha256(data).hexdigest()
    large = {"oid": digest, "size": len(data), "pointerSize": 1}
    file = {"type": "file", "path": "text.jsonl", "size": len(data), "oid": "b" * 40, "lfs": large}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            if token not in tokens:
                status, body = 403, b"{}"
            elif "/resolve/" in self.path:
                readers.add(token)
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                status, body = 206, data[first : last + 1]
            else:
                about = [file] if "/tree/" in self.path else {"id": "lab/gated", "sha": "a" * 40}
                status, body = 200, json.dumps(about).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", readers
        finally:
            server.shutdown()
