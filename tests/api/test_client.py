"""Where the client sends its token, and how long it waits."""

import os
import socket
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from mixlab.credentials import API_TOKEN
from mixlab.environment import home
from mixlab.errors import UnavailableError
from mixlab.remote import client
from mixlab.remote.client import Client
from mixlab.services import addresses
from mixlab.services.addresses import publish_api_url
from mixlab.services.servers import report_url
from tests.commands import command
from tests.examples import write_study
from tests.stand_in import StandInServer


@pytest.fixture
def listener():
    """Notes the tokens that it is sent. Once it gets a study, it answers nothing any more."""
    tokens, stalled, done = [], threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            if stalled.is_set():
                done.wait()
                return
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(b"{}")

        def do_POST(self):
            stalled.set()
            done.wait()

    with StandInServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", tokens
        done.set()
        server.shutdown()


@pytest.mark.parametrize("given", [{}, {"MIXLAB_API_TOKEN": "a given token"}])
def test_the_token_goes_only_to_this_homes_running_server_or_a_named_one(
    listener, tmp_path, monkeypatch, given
):
    url, tokens = listener
    monkeypatch.setattr(addresses, "PORT", int(url.rpartition(":")[2]))
    os.environ |= given
    token, study = API_TOKEN.get_or_create(home()), write_study(tmp_path)
    assert "No mixlab is running" in command("submit", study, status=1)[1]

    with publish_api_url(url, "http://lab:8000"):
        assert report_url("id") == "http://lab:8000/reports/id"
        (waiting := Client()).request("GET", "/healthz")
    with pytest.raises(UnavailableError):  # The port may now be another user's.
        waiting.request("GET", "/healthz")
    assert "No mixlab is running" in command("cancel", "small", status=1)[1]
    assert (tokens, report_url("id")) == ([f"Bearer {token}"], None)

    Client(url).request("GET", "/healthz")
    assert tokens == [f"Bearer {token}"] * 2


def test_a_server_that_takes_the_call_and_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(client, "ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "no answer within 0.1 s" in command("cancel", "small", "--url", url, status=1)[1]


def test_a_server_that_stalls_while_it_plans_is_given_up(listener, tmp_path, monkeypatch):
    monkeypatch.setenv("MIXLAB_PATIENCE_SECONDS", "0")
    monkeypatch.setattr(client, "CHECK_EVERY_SECONDS", 0.05)
    post = Client._post_study

    def post_with_a_short_limit(*arguments):
        monkeypatch.setattr(client, "HEALTH_SECONDS", 0.1)
        return post(*arguments)

    monkeypatch.setattr(Client, "_post_study", post_with_a_short_limit)
    _, said = command("submit", write_study(tmp_path), "--url", listener[0], status=1)
    assert "Waiting for the server to read the sources" in said
    assert "no answer within" in said
