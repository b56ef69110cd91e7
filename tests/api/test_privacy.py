"""`mixlab serve` with default settings, on a machine that has another user and a proxy."""

import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from playwright.sync_api import sync_playwright

from infra.programs import is_root, program
from mixlab.environment import service_environment
from tests.api.server import Server
from tests.examples import write_study
from tests.views import prefect

pytestmark = pytest.mark.long

OTHER_USER = 61234
TOKENS = {"MIXLAB_API_TOKEN": "the-token-of-the-api", "HF_TOKEN": "the-token-of-the-hub"}


@pytest.fixture(scope="module")
def served(new_team):
    """It has finished one study. Its home is an open folder, as an older mixlab left it."""
    with (
        tempfile.TemporaryDirectory() as name,
        socket.create_server(("127.0.0.1", 0)) as proxy,
    ):
        folder, address = Path(name), f"http://127.0.0.1:{proxy.getsockname()[1]}"
        (folder / "home" / "cache").mkdir(parents=True)
        for path in (folder, folder / "home", folder / "home" / "cache"):
            path.chmod(0o755)
        study = write_study(folder / "data")
        (folder / "data").chmod(0o700)
        proxies = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
        settings = {each: address for name in proxies for each in (name, name.upper())}
        settings |= {"no_proxy": "", "NO_PROXY": "", **TOKENS}
        settings["PREFECT_API_AUTH_STRING"] = "left:from-another-server"
        database = new_team()["MIXLAB_DATABASE_URL"]
        server = Server(folder, settings | {"MIXLAB_DATABASE_URL": database})
        try:
            results = server.ended(server.submit(study))
            started = psutil.Process(server.process.pid).children(recursive=True)
            yield SimpleNamespace(
                server=server, results=results, started=started, proxy=proxy, database=database
            )
        finally:
            server.stop()


def test_a_study_runs_and_no_call_reaches_the_proxy(served):
    assert (served.results["status"], served.results["error"]) == ("finished", None)
    served.proxy.setblocking(False)
    with pytest.raises(BlockingIOError):
        served.proxy.accept()


def as_other_user(*command):
    options = {"user": OTHER_USER, "group": OTHER_USER, "extra_groups": [], "cwd": "/"}
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    return done.stdout.splitlines()


def described(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                yield " ".join(process.cmdline()), process.environ()


@pytest.mark.skipif(not is_root(), reason="Only root can act as another user.")
def test_another_user_can_open_no_file_of_the_home_or_the_scratch_folder(served):
    folder = served.server.folder
    (guard,) = (
        p for p in served.started if p.is_running() and "mixlab.cluster.guard" in p.cmdline()
    )
    scratch = Path(guard.cmdline()[4])
    assert list(scratch.rglob("raylet.out"))
    assert list((folder / "home" / "artifacts").rglob("manifest.json"))
    (folder / "serve.log").chmod(0o644)
    usable = ["(", "-readable", "-o", "-writable", ")"]
    found = as_other_user("find", folder, scratch, "-mindepth", "1", *usable)
    assert found == [str(folder / "serve.log")]  # which shows that the search can find a file


def test_without_the_password_no_port_gives_or_changes_anything(served):
    server, study_id = served.server, served.results["id"]
    api, mlflow = server.addresses["api"], f"{server.addresses['mlflow']}/api/2.0/mlflow"
    own = {
        "PREFECT_API_URL": f"http://{urlsplit(server.addresses['prefect']).netloc}/api",
        "PREFECT_API_AUTH_STRING": f"mixlab:{server.password}",
    }
    flows = own["PREFECT_API_URL"]
    form = prefect(own, "deployments/name/study/sweep", method="GET")["id"]
    (flow_run,) = (each["id"] for each in prefect(own, "flow_runs/filter", {}))
    calls = [
        ("GET", f"{api}/v1/studies/{study_id}", None),
        ("GET", f"{api}/reports/{study_id}", None),
        ("POST", f"{api}/v1/studies", {}),
        ("POST", f"{api}/v1/studies/{study_id}/cancel", None),
        ("POST", f"{flows}/artifacts/filter", {}),
        ("POST", f"{flows}/deployments/{form}/create_flow_run", {}),
        ("DELETE", f"{flows}/flow_runs/{flow_run}", None),
        ("POST", f"{mlflow}/runs/search", {"experiment_ids": ["1"]}),
        ("POST", f"{mlflow}/experiments/delete", {"experiment_id": "1"}),
        ("GET", f"{mlflow}-artifacts/artifacts", None),
    ]
    for method, url, body in calls:
        for auth in (None, ("mixlab", ""), ("mixlab", "wrong")):
            answer = httpx.request(method, url, json=body, auth=auth, trust_env=False, timeout=120)
            assert answer.status_code == 401, url
    assert [each["id"] for each in prefect(own, "flow_runs/filter", {})] == [flow_run]

    (head,) = (p for p in served.started if p.is_running() and p.name() == "gcs_server")
    (port,) = {c.laddr.port for c in head.net_connections() if c.status == psutil.CONN_LISTEN}
    probe = [sys.executable, "-P", "-m", "mixlab.cluster.hardware", f"127.0.0.1:{port}"]
    said = subprocess.check_output(probe, env=service_environment(), text=True)  # another token
    assert said.splitlines()[-1] == "null"  # Ray refused it


def test_each_secret_is_only_in_the_processes_that_need_it(served):
    secrets = {"ui": served.server.password, "database": urlsplit(served.database).password}
    secrets |= {"api": TOKENS["MIXLAB_API_TOKEN"], "hub": TOKENS["HF_TOKEN"]}
    needed = {
        "auth:prefect": {"ui"},
        "auth:mlflow": {"ui"},
        "mixlab.services.servers": {"ui", "hub"},
        "anyio.to_process": {"ui", "database", "hub"},  # A planner is part of the server.
    }
    seen = list(described(served.started))
    assert any("raylet" in command for command, _ in seen)
    for command, environment in seen:
        allowed = next((each for name, each in needed.items() if name in command), {"hub"})
        assert {name for name, value in secrets.items() if value in str(environment)} <= allowed
        assert not [name for name, value in secrets.items() if value in command]
    logs = [served.server.folder / "serve.log", *(served.server.folder / "home" / "logs").iterdir()]
    written = "".join(log.read_text() for log in logs) + str(served.server.addresses)
    assert not [name for name, value in secrets.items() if value in written]


def test_a_browser_opens_the_report_with_the_password_of_the_uis(served):
    credentials = {"username": "mixlab", "password": served.server.password}
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=offline)
        page = browser.new_page(http_credentials=credentials)
        page.goto(f"{served.server.addresses['api']}/reports/{served.results['id']}")
        assert "small" in page.locator("h1").inner_text()
        browser.close()
