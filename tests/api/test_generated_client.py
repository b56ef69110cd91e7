"""A team's day on Postgres and S3, from a machine that has only addresses and passwords."""

import json
import os
import queue
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import torch

import mixlab
from benchmarks.harness import peer_environment
from tests.api.server import Server
from tests.commands import as_json, command
from tests.examples import write_study
from tests.stand_in import StandInServer
from tests.test_docs import blocks

pytestmark = pytest.mark.long

PAGE = "docs/how-to/work-from-another-machine.md"
GENERATOR = ("openapi-python-client==0.29.1",)
SEARCH = {"trials": 3, "vary": {"train.lr": {"low": 1e-3, "high": 1e-1, "log": True}}}
FROM_THE_REGISTRY = """
import json, sys, time, mlflow, torch

wanted = f"tags.`mixlab.winner` = 'true' and tags.`mixlab.run_id` = '{sys.argv[1]}'"
experiment = mlflow.get_experiment_by_name("search").experiment_id
for _ in range(120):  # MLflow may be filled in a moment after the study has ended.
    found = mlflow.search_logged_models([experiment], wanted, output_format="list")
    if [str(each.status) for each in found] == ["READY"]:
        break
    time.sleep(0.5)
(winner,) = found
mlflow.register_model(winner.model_uri, "winner")
decoder = mlflow.pyfunc.load_model("models:/winner/1").get_raw_model()
print(json.dumps(decoder.logits(torch.arange(24)[None]).tolist()))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, new_team):
    started = Server(tmp_path_factory.mktemp("serve"), new_team())
    yield started
    started.stop()


@pytest.fixture(autouse=True)
def _address_and_token(server, _environment):
    token = server.http.headers["Authorization"].split()[1]
    os.environ |= {"MIXLAB_API_URL": server.addresses["api"], "MIXLAB_API_TOKEN": token}


def run(*arguments, cwd, **settings):
    done = subprocess.run(
        arguments, cwd=cwd, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def logits(model):
    with torch.no_grad():
        return mixlab.load_model(model)[0].logits(torch.arange(24)[None]).tolist()


def test_a_generated_client_gets_the_winner_of_a_search(server, tmp_path):
    python = peer_environment("openapi", GENERATOR)
    (tmp_path / "openapi.json").write_bytes(server.http.get("/openapi.json").content)
    (tmp_path / "config.json").write_text('{"post_hooks": []}')  # It need not format its code.
    options = ["--path=openapi.json", "--config=config.json", "--meta=none"]
    run(python, "-m", "openapi_python_client", "generate", *options, cwd=tmp_path, PYTHONPATH="")

    study = write_study(server.data, name="search", train={"batch": 4}, tune=SEARCH)
    script = Path(__file__).with_name("use_generated_client.py")
    seen = json.loads(run(python, script, study, cwd=tmp_path, PYTHONPATH=str(tmp_path)))
    assert seen["sent"] == json.loads(study.read_text())  # It added no default, and lost no key.
    assert (seen["roots"], seen["trials"]) == ([str(server.data)], 3)
    states = [(event["status"], event["ended"]) for event in seen["events"]]
    assert (("running", False) in states, states[-1]) == (True, ("finished", True))
    about_it = [path for path in seen["requests"] if seen["id"] in path]
    assert about_it == [f"/v1/studies/{seen['id']}/events", f"/v1/studies/{seen['id']}"]

    with pytest.MonkeyPatch.context() as on_the_server:
        for name, value in (server.settings | {"MIXLAB_API_URL": ""}).items():
            on_the_server.setenv(name, value)
        expected = logits(seen["winner"])
    assert logits(tmp_path / "winner") == expected
    assert logits(seen["winner"]) == expected
    mlflow = {"MLFLOW_TRACKING_URI": server.addresses["mlflow"], "MIXLAB_API_URL": ""}
    mlflow |= {"MLFLOW_TRACKING_USERNAME": "mixlab", "MLFLOW_TRACKING_PASSWORD": server.password}
    mlflow["MIXLAB_HOME"] = str(tmp_path / "another home")
    printed = run(sys.executable, "-c", FROM_THE_REGISTRY, seen["winner"], cwd=tmp_path, **mlflow)
    assert json.loads(printed.splitlines()[-1]) == expected

    command("results", "search", "--write", tmp_path / "best.yaml")
    (chosen,) = mixlab.results("search").tuning[0].chosen.values()
    assert f"lr: {chosen}" in (tmp_path / "best.yaml").read_text()
    files = as_json("report", "search", tmp_path / "paper")["files"]
    assert str(tmp_path / "paper" / "figures" / "curves-loss.pdf") in files


def test_the_manuals_script_fetches_a_model_and_its_automation_reports_the_end(server, tmp_path):
    told = queue.Queue()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            told.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(204)
            self.end_headers()

    with StandInServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        prefect = {
            "PREFECT_API_URL": f"{server.addresses['prefect']}/api",
            "PREFECT_API_AUTH_STRING": f"mixlab:{server.password}",
            "PREFECT_HOME": str(tmp_path / "prefect"),
            "WEBHOOK_URL": f"http://127.0.0.1:{receiver.server_port}/",
        }
        run(sys.executable, "-c", blocks(PAGE, "python")[-1], cwd=tmp_path, **prefect)
        study = write_study(server.data, name='"told"')
        (tmp_path / "study.yaml").write_bytes(study.read_bytes())
        run("bash", "-e", "-o", "pipefail", "-c", blocks(PAGE, "sh")[1], cwd=tmp_path)
        assert told.get(timeout=120) == {"text": '"told" revision 1: Completed'}
        receiver.shutdown()
    (finished,) = as_json("submit", study, "--wait")["runs"]
    assert logits(tmp_path / "model") == logits(finished["id"])
