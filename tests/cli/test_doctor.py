"""`mixlab doctor` on sound set-ups of several kinds, and on damaged and suspended ones."""

import json
import socket
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler

import pytest

import mixlab
from mixlab.lineage.db.database import transaction
from mixlab.lineage.queue import free_slots
from mixlab.lineage.recorder import StudyRecorder
from mixlab.storage.memo import memoized
from tests.commands import as_json
from tests.examples import write_study
from tests.stand_in import StandInServer
from tests.suspending import suspended


def checks(status, **options):
    found = as_json("doctor", status=status, **options)["checks"]
    return {check["name"]: check for check in found}


def failing(found):
    return [name for name, check in found.items() if not check["ok"]]


def test_damaged_databases_are_named_and_a_damaged_memo_is_begun_again(home):
    free_slots()
    for name in ("mlflow", "prefect"):
        (home / name).mkdir()
        with closing(sqlite3.connect(home / name / f"{name}.db")) as opened, opened:
            opened.execute("CREATE TABLE t AS SELECT zeroblob(100000)")
    for path in home.rglob("*.db"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    found = checks(1)
    assert {"lineage", "prefect", "mlflow"} <= set(failing(found))
    for name in ("lineage", "prefect", "mlflow"):
        assert f"{name}.db is damaged" in found[name]["detail"]
        assert "move it away" in found[name]["remedy"]

    (memo := home / "cache" / "memo.db").parent.mkdir(exist_ok=True)
    memo.write_bytes(b"x" * 9999)
    assert [memoized("key", lambda n=n: n) for n in (1, 2)] == [1, 1]


def test_a_root_on_the_hub_is_sound_and_a_stuck_writer_is_named(monkeypatch):
    monkeypatch.setenv("MIXLAB_DATA_ROOTS", "hf://models/openai-community")
    monkeypatch.setenv("MIXLAB_PATIENCE_SECONDS", "0")
    free_slots()
    with transaction():
        found = checks(1)
    assert failing(found) == ["lineage"]
    assert "the turn to write" in found["lineage"]["detail"]
    assert "resume or end" in found["lineage"]["remedy"]


def test_a_store_that_is_not_the_databases_own_is_named(tmp_path):
    StudyRecorder(mixlab.plan(write_study(tmp_path)))
    found = checks(1, services={"MIXLAB_ARTIFACTS": str(tmp_path / "other")})
    assert failing(found) == ["artifacts"]
    assert "keeps its files in" in found["artifacts"]["detail"]


@pytest.mark.long
def test_each_suspended_service_is_named(team, stack):
    free_slots()
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        suspended(stack.process("postgres")),
        suspended(stack.process("weed")),
    ):
        place = f"127.0.0.1:{silent.getsockname()[1]}"
        named = {
            "PREFECT_API_URL": f"http://{place}/api",
            "MLFLOW_TRACKING_URI": f"http://{place}",
            "RAY_ADDRESS": place,
            "RAY_AUTH_TOKEN": "token",
            "MIXLAB_API_URL": f"http://{place}",
            "MIXLAB_DATA_ROOTS": "s3://mixlab/corpora",
        }
        found = checks(1, services=named, fresh=True)
    services = {"lineage": "postgresql", "artifacts": "S3", "prefect": "Prefect"}
    services |= {"mlflow": "MLflow", "ray": "Ray", "data roots": "S3", "api": "mixlab at"}
    assert failing(found) == list(services)
    for name, service in services.items():
        assert service in found[name]["detail"]
        assert "answer" in found[name]["detail"] or "timeout" in found[name]["detail"]


class _Workspace(BaseHTTPRequestHandler):
    """A Prefect behind a gateway that wants a header, with CSRF on, and a Databricks."""

    def do_GET(self):
        token = {"token": "csrf", "client": "c", "expiration": "2999-01-01T00:00:00Z"}
        self.answer(token if "csrf-token" in self.path else "3.9.8", self.headers["X-Gate"])

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if "mlflow" in self.path:
            self.answer({"experiments": []}, self.headers["Authorization"] == "Bearer token")
        else:
            self.answer([], self.headers["X-Gate"] and self.headers["Prefect-Csrf-Token"])

    def answer(self, body, allowed):
        self.send_response(200 if allowed else 403)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.mark.long
def test_prefect_and_mlflow_are_asked_with_their_own_settings():
    with StandInServer(("127.0.0.1", 0), _Workspace) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        named = {
            "PREFECT_API_URL": f"{address}/api",
            "PREFECT_CLIENT_CUSTOM_HEADERS": '{"X-Gate": "open"}',
            "MLFLOW_TRACKING_URI": "databricks",
            "MLFLOW_ENABLE_DB_SDK": "false",
            "DATABRICKS_HOST": address,
            "DATABRICKS_TOKEN": "token",
        }
        try:
            assert failing(checks(0, services=named)) == []
        finally:
            server.shutdown()
