"""The routes that stream: a run's files from a folder and from S3, and a study's events."""

import json
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import quote

import httpx
import pytest
import uvicorn
from httpx_sse import connect_sse

import mixlab
from mixlab.api import events
from mixlab.api.app import create_app
from mixlab.lineage import queue
from mixlab.lineage.db.database import database_url, engine
from mixlab.lineage.recorder import StudyRecorder
from mixlab.remote import client
from mixlab.services import file_stream
from mixlab.storage import artifact_storage, cache
from tests.api.server import TOKEN
from tests.commands import wait_until
from tests.examples import do_steps, recorded, write_study


@contextmanager
def serving(port=0):
    listener, stopping = socket.create_server(("127.0.0.1", port)), threading.Event()
    server = uvicorn.Server(uvicorn.Config(create_app(TOKEN, None, stopping), log_level="critical"))
    (thread := threading.Thread(target=server.run, args=[[listener]])).start()
    url, headers = (
        f"http://127.0.0.1:{listener.getsockname()[1]}",
        {"Authorization": f"Bearer {TOKEN}"},
    )
    try:
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as http:
            yield http
    finally:
        stopping.set()
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def http():
    with serving() as found:
        yield found


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(events, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(client, "RECONNECT_SECONDS", 0.02)
    monkeypatch.setattr(file_stream, "CHUNK_BYTES", 20_000)


@pytest.mark.parametrize(
    "backend", ["laptop", pytest.param("team", marks=pytest.mark.long)], indirect=True
)
def test_files_are_sent_by_range_and_nothing_else_is(http, tmp_path, backend):
    plan = recorded(write_study(tmp_path))
    (run,), storage = plan.runs, artifact_storage()
    trained = plan.artifacts[run.train.key]
    stored = f"{trained.facts['checkpoint']}/model.safetensors"
    with storage.open_file(trained.location, stored, trained.files[stored]) as path:
        weights, etag = path.read_bytes(), f'"{trained.files[stored]}"'
    if storage.remote:
        for folder in [*cache.cache_folder("").parent.iterdir()]:
            cache.drop(folder)

    url, size = f"/v1/runs/{run.id}/model/model.safetensors", len(weights)
    for headers, status, body in [
        ({"Range": "bytes=7-45000"}, 206, weights[7:45001]),
        ({}, 200, weights),
        ({"Range": "bytes=100-", "If-Range": etag}, 206, weights[100:]),
        ({"Range": "bytes=100-", "If-Range": '"other"'}, 200, weights),
        ({"Range": "bytes=-9"}, 206, weights[-9:]),
        ({"Range": f"bytes=5-{size + 9}"}, 206, weights[5:]),
        ({"Range": "bytes=0-1,5-6"}, 200, weights),
        ({"Range": "bytes=x"}, 200, weights),
        ({"Range": f"bytes={size}-"}, 416, b""),
    ]:
        answer = http.get(url, headers=headers)
        assert (answer.status_code, answer.headers["ETag"]) == (status, etag)
        assert answer.content == body
    assert http.get(url, headers={"Range": "bytes=-9"}).headers["Content-Range"] == (
        f"bytes {size - 9}-{size - 1}/{size}"
    )
    assert http.head(url).headers["Content-Length"] == str(size)
    assert http.head(url, headers={"Authorization": ""}).status_code == 401

    given = {
        name
        for made in plan.artifacts.values()
        for name in made.files
        if http.get(f"/v1/artifacts/{made.attempt}/{name}").status_code != 404
    }
    assert given == {"curve.parquet", "documents.parquet"}
    text = plan.artifacts[run.documents["text"].key]
    assert {http.get(f"/v1/artifacts/{text.attempt}/{n}").status_code for n in text.files} == {404}
    outside = quote(str(tmp_path / "study.json"), safe="")
    for name in ("optimizer.safetensors", "..%2F..%2Fmanifest.json", outside, "%00"):
        for route in (f"runs/{run.id}/model", f"artifacts/{trained.attempt}"):
            assert http.get(f"/v1/{route}/{name}").status_code == 404

    storage.write(f"{trained.location}/{stored}", "x" * size)
    storage.remove(f"{trained.location}/curve.parquet")
    for folder in [*cache.cache_folder("").parent.glob("*")]:
        cache.drop(folder)
    assert http.get(url).status_code == http.get(f"/v1/runs/{run.id}/curves").status_code == 410


def test_a_run_that_has_not_trained_has_no_model_yet(http, tmp_path):
    queue.submit(plan := mixlab.plan(write_study(tmp_path)))
    answer = http.get(f"/v1/runs/{plan.runs[0].id}/model")
    assert (answer.status_code, "no model yet" in answer.text) == (404, True)
    assert http.get(f"/v1/runs/{plan.runs[0].id}/items").json()["files"] == []


@pytest.mark.usefixtures("team")
def test_many_clients_follow_a_study_without_a_thread_or_connection_each(
    http, tmp_path, monkeypatch
):
    study_id = queue.submit(mixlab.plan(write_study(tmp_path)))
    route, read, reads = f"/v1/studies/{study_id}/events", events.read_event, []
    monkeypatch.setattr(events, "POLL_SECONDS", 0.2)
    monkeypatch.setattr(events, "read_event", lambda id: reads.append(time.monotonic()) or read(id))
    with ExitStack() as stack:
        threads = threading.active_count()
        streams = [
            stack.enter_context(connect_sse(http, "GET", route)).iter_sse() for _ in range(50)
        ]
        assert {next(stream).json()["status"] for stream in streams} == {"queued"}
        reads.clear()
        wait_until(lambda: len(reads) > 3)
        assert reads[3] - reads[0] >= 0.2  # Fifty clients of their own would read fifty times.
        assert threading.active_count() < threads + 10
        assert engine(database_url()).pool.checkedout() <= 1
        assert http.post(f"/v1/studies/{study_id}/cancel").json()["status"] == "cancelled"
        for stream in streams:
            (last,) = (sent.json() for sent in stream)
            assert (last["ended"], last["runs"]) == (True, {"cancelled": 1})
    assert json.loads(http.get(route).text.removeprefix("data:")) == last
    assert http.get(f"/v1/studies/{'0' * 16}/events").status_code == 404


def test_waiting_follows_a_study_across_a_restart_of_the_server(tmp_path):
    os.environ |= {"MIXLAB_API_TOKEN": TOKEN, "MIXLAB_PATIENCE_SECONDS": "20"}
    study_id, seen = queue.submit(plan := mixlab.plan(write_study(tmp_path))), []
    with ThreadPoolExecutor() as pool:
        with serving() as first:
            waiting = pool.submit(client.Client(str(first.base_url)).wait, study_id, seen.append)
            wait_until(lambda: seen)
        record = StudyRecorder(plan)
        do_steps(plan)
        record.update_runs(None, {}, "failed")
        record.close("finished", None)
        with serving(first.base_url.port):
            assert waiting.result().runs[0].metrics
    assert (seen[0].status, seen[-1].status, seen[-1].runs) == (
        "queued",
        "finished",
        {"finished": 1},
    )
