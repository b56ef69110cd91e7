"""The client behind `mixlab submit` and `mixlab cancel`."""

import os
import time
import uuid
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from mixlab.analysis.results import Results
from mixlab.api import access
from mixlab.errors import InputError, MixlabError, NotFoundError, UnavailableError
from mixlab.patience import patiently
from mixlab.redaction import without_credentials
from mixlab.study.loading import locate, read_text


class Client:
    def __init__(self, url: str | None = None) -> None:
        named = url or os.environ.get("MIXLAB_API_URL") or access.announced()
        url = named or f"http://127.0.0.1:{access.PORT}"
        self.url = without_credentials(url if "://" in url else f"http://{url}")
        try:
            local = urlsplit(self.url).hostname in ("127.0.0.1", "localhost", "::1")
            self.http = httpx.Client(base_url=self.url, trust_env=not local)
        except (ValueError, httpx.InvalidURL):
            raise InputError(f"'{self.url}' is not an address. Write http://HOST:PORT.") from None
        # The stored token is this machine's server's, and goes to no other.
        own = local or self.url == access.announced()
        if token := access.given_token() or (access.stored_token() if own else None):
            self.http.headers["Authorization"] = f"Bearer {token}"
        self.http.timeout = httpx.Timeout(3600, connect=10)  # planning reads new sources whole

    def ask(self, method: str, path: str, **options: Any) -> Any:
        try:
            answer = self.http.request(method, path, **options)
            body = answer.json() if answer.status_code < 500 or answer.status_code == 503 else {}
        except (httpx.TransportError, ValueError):
            raise UnavailableError(
                f"No mixlab answers at {self.url}. Start `mixlab serve`, or set MIXLAB_API_URL."
            ) from None
        if answer.is_success:
            return body
        status = answer.status_code
        detail = body.get("detail", f"The server failed with status {status}. See its log.")
        if status == 401:
            raise MixlabError(f"{self.url} refused the token. Set MIXLAB_API_TOKEN to its token.")
        if status == 404:
            raise NotFoundError(detail)
        if status in (409, 413, 422):
            raise InputError(detail)
        raise (UnavailableError if status > 500 else MixlabError)(detail)

    def submit(self, study: str, scale: str | None) -> dict[str, Any]:
        """Relative paths keep their meaning, so the server must see the data where we do."""
        path = locate(study)
        given = {"scale": scale, "folder": str(path.absolute().parent), "name": path.stem[:100]}
        options = {
            "content": read_text(path).encode(),
            "params": {name: value for name, value in given.items() if value},
            "headers": {"Idempotency-Key": uuid.uuid4().hex, "Content-Type": "application/yaml"},
        }
        self.ask("GET", "/healthz")  # so that a wrong address fails at once
        try:
            return dict(patiently(self.ask)("POST", "/v1/studies", **options))
        except InputError as error:
            raise InputError(str(error).replace("the study", study, 1)) from None

    def wait(self, study_id: str, watch: Callable[[Results], None]) -> Results:
        """Until the study has ended, through any restart of the server."""
        while True:
            found = Results.model_validate(patiently(self.ask)("GET", f"/v1/studies/{study_id}"))
            watch(found)
            if found.status not in ("queued", "running"):
                return found
            time.sleep(1 + len(found.runs) / 100)

    def cancel(self, study: str) -> Results:
        """Takes an id, or a name, whose newest unended revision is meant."""
        named = self.ask("GET", "/v1/studies", params={"name": study[:100]})["studies"]
        unended = [each for each in named if each["status"] in ("queued", "running")]
        study_id = (unended or named)[0]["id"] if named else quote(study, safe="")
        self.ask("POST", f"/v1/studies/{study_id}/cancel")
        return self.wait(study_id, lambda found: None)
