"""The API over real HTTP and Postgres. No runner is attached, so studies stay queued."""

import json
import os
import re
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection

import httpx
import psutil
import pytest
import uvicorn

import mixlab
from mixlab.api.app import create_app
from mixlab.credentials import API_TOKEN, UI_PASSWORD
from mixlab.lineage import queue
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import StudyRow
from mixlab.storage.reports import store_report
from tests.commands import alive, as_json, command, wait_until
from tests.examples import recorded, write_study
from tests.usercode.ideas import BLOCKS, MODEL, write_code

TOKEN, PASSWORD = "a-token-for-tests", "a-password-for-tests"


@pytest.fixture(scope="module")
def url():
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(create_app(TOKEN, PASSWORD), log_level="warning"))
    (thread := threading.Thread(target=server.run, args=[[listener]])).start()
    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    server.should_exit = True
    thread.join()


@pytest.fixture
def api(url, team, tmp_path, monkeypatch):
    monkeypatch.setenv("MIXLAB_DATA_ROOTS", str(tmp_path / "data"))
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as client:
        yield client


@pytest.fixture
def study(tmp_path):
    return json.loads(write_study(tmp_path / "data").read_text())


@pytest.mark.usefixtures("api", "study")
def test_submit_sends_the_study_with_its_changes(url, tmp_path, monkeypatch):
    monkeypatch.setenv("MIXLAB_API_TOKEN", TOKEN)
    options = (tmp_path / "data" / "study.json", "--set", "train.lr=0.02", "--set", "seeds=2")
    queued = as_json("results", as_json("submit", *options, "--url", url)["id"])["runs"]
    assert [run["id"] for run in queued] == [run["id"] for run in as_json("plan", *options)["runs"]]


def test_only_the_health_check_needs_no_token(api, url):
    assert httpx.get(f"{url}/healthz", trust_env=False).json() == {"status": "ok"}
    paths = api.get("/openapi.json").json()["paths"]
    routes = [(m, re.sub(r"{\w+}", "x", p)) for p in paths for m in paths[p] if p != "/healthz"]
    assert len(routes) == 18
    for method, path in [*routes, ("get", "/openapi.json"), ("post", "/healthz")]:
        for given in (b"", b"Bearer", b"Bearer \xff", f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}"):
            assert api.request(method, path, headers={"Authorization": given}).status_code == 401
        assert httpx.request(method, url + path, trust_env=False).status_code == 401


@pytest.mark.parametrize("secret", [API_TOKEN, UI_PASSWORD])
def test_a_secret_is_made_once_and_kept_for_its_owner(secret, home, monkeypatch):
    made = secret.get_or_create(home)
    assert (len(made) > 40, secret.get_or_create(home)) == (True, made)
    assert stat.S_IMODE((home / secret.file).stat().st_mode) == 0o600
    monkeypatch.setenv(secret.variable, "given")
    assert secret.get_or_create(home) == "given"
    monkeypatch.setenv(secret.variable, "two\nlines")
    with pytest.raises(mixlab.InputError, match=f"{secret.variable} must be one line"):
        secret.get_or_create(home)


def test_the_password_of_the_uis_opens_a_report_and_nothing_else(api, url, study):
    study_id = api.post("/v1/studies", json=study).json()["id"]
    api.post(f"/v1/studies/{study_id}/cancel")
    with transaction() as session:
        session.get_one(StudyRow, study_id).report = store_report(
            "reports/small.html", "<h1>small</h1>"
        )
    with httpx.Client(base_url=url, trust_env=False, timeout=120) as browser:
        for wrong in (None, ("mixlab", ""), ("mixlab", TOKEN)):
            asked = browser.get(f"/reports/{study_id}", auth=wrong)
            assert (asked.status_code, asked.headers["WWW-Authenticate"][:5]) == (401, "Basic")
        browser.auth = ("mixlab", PASSWORD)
        page, missing = browser.get(f"/reports/{study_id}"), browser.get("/reports/<b>")
        assert (page.text, page.headers["Content-Type"][:9]) == ("<h1>small</h1>", "text/html")
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert (missing.status_code, missing.headers["Content-Type"][:10]) == (404, "text/plain")
        assert browser.get(f"/v1/studies/{study_id}").status_code == 401
        assert browser.post("/v1/studies").status_code == 401


def test_planning_stops_when_its_client_leaves(api, url, study, tmp_path):
    def planner():
        for process in alive(psutil.Process().children()):
            with suppress(psutil.Error):
                if str(source) in (file.path for file in process.open_files()):
                    return process
        return None

    source = tmp_path / "data" / "text.jsonl"
    os.truncate(source, 1 << 40)  # It takes no room, and a quarter of an hour to read.
    connection = HTTPConnection(url.removeprefix("http://"))
    try:
        connection.request("POST", "/v1/studies", json.dumps(study), dict(api.headers))
        reading = wait_until(planner)
        connection.close()
        wait_until(lambda: not alive([reading]), seconds=120)
    finally:
        source.unlink()
    assert api.get("/v1/studies").json()["studies"] == []


@pytest.mark.long
def test_a_frozen_database_gives_every_request_503_and_the_api_outlasts_it(api, study, stack):
    def ask(number):
        if number % 15:
            return api.get("/v1/studies")
        return api.post("/v1/studies", json=study, headers={"Idempotency-Key": str(number)})

    assert api.post("/v1/plans", json=study).status_code == 200
    (postgres := stack.process("postgres")).suspend()
    frozen = [postgres, *postgres.children()]
    try:
        for process in frozen:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        with ThreadPoolExecutor(60) as pool:  # more than the server has threads or connections
            answers = list(pool.map(ask, range(60)))
        answers.append(api.post("/v1/studies", json=study))
        assert api.get("/healthz").status_code == 200
    finally:
        for process in alive(frozen):
            process.resume()
    assert {answer.status_code for answer in answers} == {503}
    assert all("lineage database" in answer.json()["detail"] for answer in answers)
    assert api.get("/v1/studies").json()["studies"] == []


def test_a_body_over_a_megabyte_is_refused_with_or_without_its_length(api, study):
    fitting = json.dumps(study).encode().ljust(10**6)
    assert api.post("/v1/plans", content=fitting).status_code == 200
    assert api.post("/v1/studies", content=fitting + b" ").status_code == 413
    assert api.post("/v1/studies", content=iter([fitting, b" "])).status_code == 413


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"train": {"lr": "fast"}}, "train.lr"),
        ({"mixtur": {}}, "mixtur"),
        ({"vary": {"model.attention": ["full", "os.system"]}}, "model.attention"),
        ({"tokenizer": {"kind": "subprocess:Popen"}}, "tokenizer"),
        ({"sources": {"text": "text.jsonl", "code": "../outside.txt"}}, "sources.code"),
        ({"sources": {"text": "text.jsonl", "code": "s3://mixlab/other"}}, "sources.code"),
        ({"vary": {"sources.code": ["code.jsonl", "../outside.txt"]}}, "sources.code"),
        ({"name": "a\0b"}, None),
        ({"name": "\ud800"}, None),
    ],
)
def test_an_invalid_study_gets_422_with_its_field(api, study, tmp_path, change, field):
    (tmp_path / "outside.txt").write_text("private " * 9000)
    for path in ("/v1/studies", "/v1/plans"):
        answer = api.post(path, content=json.dumps(study | change))
        assert (answer.status_code, answer.json()["field"]) == (422, field), answer.text
    assert api.get("/v1/studies").json()["studies"] == []


def test_a_study_has_code_only_from_the_code_roots(api, study, tmp_path, monkeypatch):
    write_code(tmp_path / "code", {"ideas.py": f"open({str(tmp_path / 'ran')!r}, 'w')\n{BLOCKS}"})
    study |= {"plugins": [str(tmp_path / "code" / "ideas.py")], "model": MODEL}
    for route in ("/v1/plans", "/v1/studies"):
        answer = api.post(route, json=study)
        assert (answer.status_code, "MIXLAB_CODE_ROOTS" in answer.text) == (422, True)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setenv("MIXLAB_CODE_ROOTS", str(tmp_path / "code"))
    assert api.post("/v1/studies", json=study).status_code == 202
    assert (tmp_path / "ran").exists()


def test_the_folder_cannot_lead_outside_either(api, study, tmp_path):
    write_study(tmp_path)
    for folder in (str(tmp_path), ".."):
        answer = api.post("/v1/plans", json=study, params={"folder": folder})
        assert "MIXLAB_DATA_ROOTS" in answer.json()["detail"]


def test_a_plan_is_the_commands_in_json_or_yaml(api, study, tmp_path):
    expected = mixlab.plan(tmp_path / "data" / "study.json").to_dict()
    as_yaml = "\r\n".join(f"{key}: {json.dumps(value)}" for key, value in study.items())
    assert api.post("/v1/plans", json=study).json() == expected
    assert api.post("/v1/plans", content=as_yaml.encode("utf-8-sig")).json() == expected


def test_eight_requests_with_one_key_make_one_study(api, study):
    def send(body, key="once"):
        return api.post("/v1/studies", json=body, headers={"Idempotency-Key": key})

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(send, [study] * 8))
    assert {answer.status_code for answer in answers} == {202}
    (study_id,) = {answer.json()["id"] for answer in answers}
    assert send(study | {"seeds": 2}).status_code == 409
    assert [job.study_id for job in queue.jobs()] == [study_id]

    cancelled = api.post(f"/v1/studies/{study_id}/cancel").json()
    assert [cancelled["status"], cancelled["runs"][0]["status"]] == ["cancelled"] * 2
    assert send(study).json() == {"id": study_id, "status": "cancelled"}
    assert send(study, "again").json() == {"id": study_id, "status": "queued"}


def test_a_full_queue_gets_429_until_a_study_leaves_it(api, study, monkeypatch):
    monkeypatch.setenv("MIXLAB_MAX_QUEUE", "2")
    answers = [api.post("/v1/studies", json=study | {"name": name}) for name in "abac"]
    assert [answer.status_code for answer in answers] == [202, 202, 202, 429]
    assert len(api.get("/v1/studies").json()["studies"]) == 2
    api.post(f"{answers[0].headers['Location']}/cancel")
    assert api.post("/v1/studies", json=study | {"name": "c"}).status_code == 202


def test_pages_hold_each_study_once_though_more_arrive(api, study):
    names = ["'; DROP TABLE studies; --", "100%", "<script>", "a_b", "日本語"]
    for name in names:
        api.post("/v1/studies", json=study | {"name": name})
    page, seen = api.get("/v1/studies", params={"limit": 2}).json(), []
    api.post("/v1/studies", json=study)
    while seen.extend(each["name"] for each in page["studies"]) or page["next"]:
        page = api.get("/v1/studies", params={"limit": 2, "after": page["next"]}).json()
    assert seen == names[::-1]
    assert [
        s["runs"] for s in api.get("/v1/studies", params={"name": names[0]}).json()["studies"]
    ] == [1]
    assert api.get("/v1/studies", params={"name": "%"}).json()["studies"] == []
    assert api.get("/v1/studies", params={"limit": 0}).json()["field"] == "limit"
    assert api.get("/v1/studies/%00").status_code == 404


def test_the_commands_are_its_client(api, url, study, tmp_path):
    file, named = (
        tmp_path / "data" / "study.json",
        {"MIXLAB_API_URL": url, "MIXLAB_API_TOKEN": TOKEN},
    )
    accepted = as_json("submit", file, services=named)
    assert as_json("cancel", "small", services=named)["id"] == accepted["id"]
    assert "refused the token" in command("submit", file, "--url", url, status=1)[1]
    outside = command("submit", write_study(tmp_path), services=named, status=2)[1]
    assert f"{tmp_path}/study.json, line 4: sources.text" in outside


def test_cancel_does_not_guess_between_unrelated_studies_of_one_name(api, url, tmp_path):
    (tmp_path / "data").mkdir()
    named, ids = {"MIXLAB_API_URL": url, "MIXLAB_API_TOKEN": TOKEN}, []
    for folder, seeds in (("a", 1), ("b", 2)):
        file = write_study(tmp_path / "data" / folder, name="study", seeds=seeds)
        ids.append(as_json("submit", file, services=named)["id"])
    _, said = command("cancel", "study", services=named, status=2)
    assert [each in said for each in ids] == [True, True]
    assert [job.study_id for job in queue.jobs()] == ids


@pytest.mark.parametrize(
    ("skipped", "tested"),
    [
        ("/(events|status|record|overview|lookup|data-roots)$|/runs/|/artifacts/", 8),
        pytest.param("/events$", 18, marks=pytest.mark.long),  # Without a runner, no stream ends.
    ],
)
def test_schemathesis_finds_no_server_error(api, url, tmp_path, skipped, tested):
    os.environ |= {"HF_HUB_OFFLINE": "1", "MIXLAB_TASKS": str(tmp_path)}  # Nothing is downloaded.
    run_id = recorded(write_study(tmp_path / "data")).runs[0].id
    assert api.get(f"/v1/lineage/{run_id}").json()["run"]["id"] == run_id
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance,ignored_auth"
    options = [f"--checks={checks}", "--seed=0", "--max-examples=30", "--no-color"]
    options.append("--request-timeout=120")  # The first plan reads its sources, on busy cores.
    options.append(f"--exclude-path-regex={skipped}")
    document = api.get("/openapi.json").json()
    # Drawing studies from their full schema takes many minutes.
    document["components"]["schemas"]["Study"] = {
        "type": "object",
        "required": ["sources", "mixture"],
    }
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    schemathesis = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", f"--url={url}"]
    done = subprocess.run(
        [*schemathesis, *options, "-H", f"Authorization: Bearer {TOKEN}"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Tested: {tested}" in done.stdout
