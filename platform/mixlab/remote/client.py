"""The HTTP client, which sends the token, and turns the server's errors into mixlab's."""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from httpx_sse import EventSource
from pydantic import BaseModel, ValidationError

from mixlab.analysis.results import Results
from mixlab.credentials import API_TOKEN
from mixlab.data.reading.records import has_surrogate
from mixlab.environment import home, is_loopback
from mixlab.errors import InputError, MixlabError, NotFoundError, UnavailableError
from mixlab.redaction import without_credentials
from mixlab.remote.messages import StudyEvent
from mixlab.retry import announce, run_in_daemon, with_retries
from mixlab.services.addresses import running_api_url
from mixlab.storage.ranges import DamagedError
from mixlab.study.loading import find_study_file, read_text
from mixlab.variables import variables

CONNECT_SECONDS = 10
HEALTH_SECONDS = 20
ANSWER_SECONDS = 60
PLAN_SECONDS = 3600
"""The limit is long because planning reads new sources in full. Health checks go on meanwhile."""
CHECK_EVERY_SECONDS = 5
RECONNECT_SECONDS = 1
_REMEDY = "Start `mixlab serve`, or set MIXLAB_API_URL."
_ERRORS = {404: NotFoundError, 409: InputError, 410: DamagedError, 413: InputError, 422: InputError}

M = TypeVar("M", bound=BaseModel)


def _error_in(answer: httpx.Response, url: str) -> MixlabError:
    if (status := answer.status_code) == 401:
        return MixlabError(f"{url} refused the token. Set MIXLAB_API_TOKEN to its token.")
    body = json.loads(answer.read()) if status < 500 or status == 503 else {}
    detail = body.get("detail", f"The server failed with status {status}. See its log.")
    return _ERRORS.get(status, UnavailableError if status > 500 else MixlabError)(detail)


class Client:
    """A client for the server at a given address, or else for the one running from this home."""

    def __init__(self, url: str | None = None) -> None:
        self.named = named = url or variables().api_url
        if named:
            self.named = without_credentials(named if "://" in named else f"http://{named}")
            try:
                httpx.URL(self.named)
            except (ValueError, httpx.InvalidURL):
                raise InputError(
                    f"'{self.named}' is not an address. Write http://HOST:PORT."
                ) from None
        self._clients: dict[bool, httpx.Client] = {}

    @property
    def url(self) -> str:
        """The server's address. It is read each time, as a stopped server's port may be reused."""
        if found := self.named or running_api_url():
            return found
        raise UnavailableError(f"No mixlab is running with MIXLAB_HOME={home()}. {_REMEDY}")

    def _authorized(self, url: str) -> httpx.Client:
        # The stored token belongs to the local server, and is sent to no other machine or proxy.
        local = not self.named or is_loopback(url) or url == running_api_url()
        if local not in self._clients:
            self._clients[local] = httpx.Client(trust_env=not local)
        if token := API_TOKEN.from_environment() or (
            API_TOKEN.from_file(home()) if local else None
        ):
            if not (token.isascii() and token.isprintable()):
                raise InputError("The API token must be one line of ASCII. Set MIXLAB_API_TOKEN.")
            self._clients[local].headers["Authorization"] = f"Bearer {token}"
        return self._clients[local]

    @contextmanager
    def _exchange(
        self, method: str, path: str, seconds: float | None = None, **options: Any
    ) -> Iterator[httpx.Response]:
        """Yield an answer whose body is still to be read, unless the answer is an error."""
        url, seconds = self.url, seconds or ANSWER_SECONDS
        options["timeout"] = httpx.Timeout(seconds, connect=CONNECT_SECONDS)
        try:
            with self._authorized(url).stream(method, url + path, **options) as answer:
                if not (answer.is_success or answer.status_code == 416):
                    raise _error_in(answer, url)
                yield answer
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise UnavailableError(
                f"mixlab at {url} gave no answer within {seconds:g} seconds. "
                "See its log, and restart it if it has stalled."
            ) from None
        except (httpx.TransportError, json.JSONDecodeError, UnicodeError):
            raise UnavailableError(f"No mixlab answers at {url}. {_REMEDY}") from None

    def request(self, method: str, path: str, seconds: float | None = None, **options: Any) -> Any:
        with self._exchange(method, path, seconds, **options) as answer:
            return json.loads(answer.read())

    def get(self, path: str, **parameters: str | None) -> Any:
        """Return a route's JSON. A parameter that is None is left out."""
        given = {name: value for name, value in parameters.items() if value is not None}
        if any(map(has_surrogate, given.values())):
            raise InputError("A name that is not UTF-8 cannot be sent to a server. Give an id.")
        return self.request("GET", path, params=given)

    def stream(
        self, path: str, headers: dict[str, str] | None = None
    ) -> AbstractContextManager[httpx.Response]:
        return self._exchange("GET", path, headers=headers)

    def parse(self, model: type[M], body: object) -> M:
        """Validate what the server sent, which decides the names of files on this machine."""
        try:
            return model.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
            raise MixlabError(
                f"The answer from {self.url} was refused ({'.'.join(map(str, first['loc']))}: "
                f"{first['msg']}). Check that the server has this version of mixlab."
            ) from None

    def submit(self, study: str, scale: str | None, text: str | None = None) -> dict[str, Any]:
        """Submit a study file, or `text` in its place.

        The server must see the study's data at the same paths as this machine.
        """
        path = find_study_file(study)
        given = {"scale": scale, "folder": str(path.absolute().parent), "name": path.stem[:100]}
        options = {
            "content": (text or read_text(path)).encode(),
            "params": {name: value for name, value in given.items() if value},
            "headers": {"Idempotency-Key": uuid.uuid4().hex, "Content-Type": "application/yaml"},
        }
        self.request("GET", "/healthz", HEALTH_SECONDS)  # A wrong address fails here, at once.
        try:
            return dict(with_retries(self._post_study)(options))
        except InputError as error:
            label = f"{study} as --set rewrote it" if text else study
            raise InputError(str(error).replace("the study", label, 1)) from None

    def _post_study(self, options: dict[str, Any]) -> Any:
        answer = run_in_daemon(lambda: self.request("POST", "/v1/studies", PLAN_SECONDS, **options))
        if not wait([answer], CHECK_EVERY_SECONDS).done:
            announce("Waiting for the server to read the sources and plan the study.")
        while not wait([answer], CHECK_EVERY_SECONDS).done:
            self.request("GET", "/healthz", HEALTH_SECONDS)
        return answer.result()

    def _follow(self, study_id: str, watch: Callable[[StudyEvent], None]) -> bool:
        """Pass on the events of one connection, and return whether the study has ended."""
        event = None
        try:
            with self.stream(f"/v1/studies/{study_id}/events") as answer:
                for sent in EventSource(answer).iter_sse():
                    watch(event := self.parse(StudyEvent, sent.json()))
        except UnavailableError:
            if event is None:  # Otherwise the outage begins now, and is timed by the next call.
                raise
        return bool(event and event.ended)

    def wait(self, study_id: str, watch: Callable[[StudyEvent], None]) -> Results:
        """Follow the study's events until it has ended, even across restarts of the server."""
        while True:
            if with_retries(self._follow)(study_id, watch):
                found = self.parse(Results, with_retries(self.get)(f"/v1/studies/{study_id}"))
                if found.status not in ("queued", "running"):  # It may have been submitted again.
                    return found
            time.sleep(RECONNECT_SECONDS)

    def cancel(self, study: str) -> Results:
        """Cancel a study and wait for it to stop. A name means its newest unfinished revision."""
        named = self.request("GET", "/v1/studies", params={"name": study[:100]})["studies"]
        unended = [each for each in named if each["status"] in ("queued", "running")]
        newest = {each["name"]: each["id"] for each in reversed(unended or named)}
        if len(newest) > 1:
            listed = ", ".join(f"{each} ({name})" for name, each in newest.items())
            raise InputError(f"Several studies are called '{study}'. Give the id of one: {listed}.")
        study_id = (unended or named)[0]["id"] if named else quote(study, safe="")
        self.request("POST", f"/v1/studies/{study_id}/cancel")
        return self.wait(study_id, lambda event: None)
