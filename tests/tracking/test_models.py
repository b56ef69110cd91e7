"""Logged and registered models, against the real MLflow server and its database."""

import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import mlflow
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import mixlab
from mixlab.environment import service_environment
from mixlab.errors import InputError, MixlabError
from mixlab.storage.artifacts import ArtifactStore
from mixlab.tracking.mlflow_logger import MlflowLogger
from mixlab.tracking.model_links import LINKS
from tests.commands import as_json, command, kill_all, wait_until
from tests.examples import published_model, recorded, write_study
from tests.usercode.ideas import BLOCKS, MODEL, write_code
from tests.views import Tracked

BRIEF = {
    "mixture": {"shares": {"code": 0.5, "text": "rest"}, "tokens": 512},
    "evals": [{"max_bytes": 200}],
}
TOKENS = torch.tensor([[1, 2, 3, 100, 50]])
PASSWORD = "the tests' password"


class Machines:
    """Switches this process between the server's machine and others, which have empty homes."""

    def __init__(self, services, folder, monkeypatch):
        self.folder, self.patch = folder, monkeypatch
        self.database, self.url = services["MLFLOW_TRACKING_URI"], services["MIXLAB_MLFLOW_UI_URL"]
        self.home = Path(self.database.removeprefix("sqlite:///")).parent
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "mixlab")
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        self.on_server()

    def on_server(self):
        self.patch.setenv("MIXLAB_HOME", str(self.home))
        self.patch.setenv("MLFLOW_TRACKING_URI", self.database)

    def elsewhere(self, name="elsewhere"):
        self.patch.setenv("MIXLAB_HOME", str(self.folder / name))
        self.patch.setenv("MLFLOW_TRACKING_URI", self.url)

    def request(self, method, path, **options):
        url = f"{self.url}/api/2.0/mlflow-artifacts/artifacts/{path}"
        return httpx.request(method, url, auth=("mixlab", PASSWORD), trust_env=False, **options)

    def runs(self, study):
        return Tracked(self.url)(study, "run")


@pytest.fixture
def machines(services, tmp_path, monkeypatch):
    return Machines(services, tmp_path, monkeypatch)


def log(plan, **changes):
    results = mixlab.results(plan.study.name).model_copy(update=changes)
    (logger := MlflowLogger(plan, results.id, results.revision)).close(results)
    assert logger.failure is None
    return plan


def run_study(folder, name, **changes):
    return log(recorded(write_study(folder, name=name, **BRIEF | changes)))


def only_model(machines, study):
    (run,) = machines.runs(study).values()
    return run.data.tags["mixlab.model_uri"]


def logits_at(uri, **config):
    return mlflow.pyfunc.load_model(uri, model_config=config).get_raw_model().logits(TOKENS)


def logits_of(run, **options):
    return mixlab.load_model(run.id, **options)[0].logits(TOKENS)


def copies(machines, uri):
    return [*(machines.home / "mlflow").glob(f"**/{uri.removeprefix('models:/')}/**/*.safetensors")]


def test_another_machine_loads_registers_and_runs_a_model(machines, tmp_path):
    evals = [{"max_bytes": 200, "every": 1}]
    tokenizer = {"kind": "bpe", "vocab_size": 280}
    plan = recorded(
        write_study(tmp_path, name="served", **BRIEF | {"evals": evals}, tokenizer=tokenizer)
    )
    (report := tmp_path / "report.html").write_text("<p>café</p>")
    (run,) = log(log(plan, report=str(report)), report=str(report)).runs
    expected, scores = logits_of(run), mixlab.results("served").runs[0].metrics
    sampling = ("--max-tokens", 6, "--temperature", 0.8, "--seed", 3)
    text = as_json("generate", run.id, "--prompt", "the", *sampling)["text"]
    uri = only_model(machines, "served")
    assert torch.equal(logits_at(uri), expected)  # The database's own clients read the store.
    assert not copies(machines, uri)

    machines.elsewhere()
    client, (child,) = MlflowClient(), machines.runs("served").values()
    (logged,) = client.search_logged_models([child.info.experiment_id])
    assert [output.model_id for output in child.outputs.model_outputs] == [logged.model_id]
    assert "bpb/text/step-1" in scores
    assert {m.key: m.value for m in logged.metrics} == {
        m: scores[m] for m in ("bpb/text", "bpb/code")
    }
    assert len(client.get_metric_history(child.info.run_id, "bpb/text")) == 1
    assert (logged.tags["mixlab.run_id"], logged.tags["mixlab.role"]) == (run.id, "reported")

    assert mlflow.register_model(f"runs:/{child.info.run_id}/model", "served").version == "1"
    assert client.get_model_version_download_uri("served", "1").startswith("mlflow-artifacts:/")
    (download := tmp_path / "download").mkdir()
    model = mlflow.pyfunc.load_model("models:/served/1", dst_path=str(download))
    assert torch.equal(model.get_raw_model().logits(TOKENS), expected)
    assert torch.equal(mixlab.load_model(download / "data")[0].logits(TOKENS), expected)
    suffixes = {path.suffix for path in download.rglob("*.*")}
    assert suffixes == {".json", ".safetensors"}

    params = {"max_tokens": 6, "temperature": 0.8, "seed": 3}
    assert model.predict("the", params) == [text]
    first, second = model.predict(pd.DataFrame({"prompt": ["the", "the"]}), params)
    assert first == text != second
    assert model.predict(["the"], params | {"stop": [text[-1]]}) == [text.split(text[-1])[0]]
    assert model.unwrap_python_model().tokenizer.entries == 280
    for prompt, wrong, message in (("a", {"top_p": 0.0}, "top_p"), ("\1" * 99, {}, "context 64")):
        with pytest.raises(InputError, match=message):
            model.predict(prompt, wrong)

    (shown,) = Tracked(machines.url)("served", "report").values()
    fetched = mlflow.artifacts.download_artifacts(f"{shown.info.artifact_uri}/report.html")
    assert shown.info.artifact_uri.startswith("mlflow-artifacts:/")
    assert Path(fetched).read_text() == "<p>café</p>"
    sources = {i.dataset.name: mlflow.data.get_source(i) for i in child.inputs.dataset_inputs}
    assert sources["text"].load() == str(tmp_path / "text.jsonl")

    machines.on_server()
    assert torch.equal(logits_at("models:/served/1"), expected)


def test_mlflow_neither_changes_the_store_nor_serves_more_of_it(machines, tmp_path):
    (run,) = (plan := run_study(tmp_path, "guarded", seeds=[1])).runs
    store, uri = ArtifactStore(), only_model(machines, "guarded")
    folder = f"models/{uri.removeprefix('models:/')}/artifacts"
    weights = machines.request("GET", f"{folder}/data/model.safetensors").content
    links = machines.request("GET", f"{folder}/{LINKS}").json()

    def served_with(**link):
        files = {"other": links["files"]["model.safetensors"] | link}
        machines.request("PUT", f"{folder}/{LINKS}", json=links | {"files": files})
        return machines.request("GET", f"{folder}/data/other")

    assert served_with().content == weights
    node = run.documents["text"]
    name, digest = next(iter(plan.artifacts[node.key].files.items()))
    for link in (
        {"kind": "documents", "key": node.key, "name": name, "sha256": digest},
        {"name": f"../../../documents/{node.key}/{plan.artifacts[node.key].attempt}/{name}"},
        {"sha256": digest},
    ):
        assert served_with(**link).is_error
    machines.request("PUT", f"{folder}/{LINKS}", json=links).raise_for_status()

    machines.request("PUT", f"{folder}/data/model.safetensors", content=b"x").raise_for_status()
    machines.elsewhere()
    with pytest.raises(MixlabError, match="not the file that was logged"):
        logits_at(uri)
    for _ in range(2):
        machines.request("DELETE", f"{folder}/data/model.safetensors").raise_for_status()
    assert machines.request("GET", f"{folder}/data/model.safetensors").content == weights
    MlflowClient().create_registered_model("guarded")
    with pytest.raises(MlflowException, match="Invalid model version source"):
        MlflowClient().create_model_version("guarded", "s3://mixlab/artifacts")
    machines.request("DELETE", folder).raise_for_status()
    assert store.find("train", run.train.key)


def test_a_registered_model_outlives_its_study_until_its_version_is_deleted(machines, tmp_path):
    plan = run_study(tmp_path, "kept", seeds=[2, 3, 4])
    expected, store = [*map(logits_of, plan.runs)], ArtifactStore()
    uris = [machines.runs("kept")[run.name].data.tags["mixlab.model_uri"] for run in plan.runs]
    machines.elsewhere()
    mlflow.register_model(uris[0], "kept")
    machines.on_server()
    with machines.patch.context() as patch:  # A machine that has the store need not know MLflow.
        patch.delenv("MLFLOW_TRACKING_URI")
        assert as_json("delete", "kept")["registered"] == [{"name": "kept", "version": 1}]
    mlflow.register_model(uris[1], "kept")  # The server does not see this one.
    MlflowClient().delete_logged_model(uris[1].removeprefix("models:/"))
    output, _ = command("delete", "kept", "--yes")
    assert "version 2 of the registered model 'kept' stay" in output
    assert "version 1 of the registered model 'kept' stay" in command("gc", "--delete")[0]

    machines.elsewhere()
    for version in (1, 2):
        assert torch.equal(logits_at(f"models:/kept/{version}"), expected[version - 1])
    with pytest.raises(MixlabError, match="If the study 'kept' was deleted or dropped, run it"):
        logits_at(uris[2])
    MlflowClient().delete_model_version("kept", "1")
    machines.on_server()
    command("gc", "--delete")
    assert [bool(store.find("train", run.train.key)) for run in plan.runs] == [False, True, False]

    machines.patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/text.jsonl")
    assert "Nothing was removed, since MLflow" in command("gc", "--delete", status=1)[1]


@pytest.mark.long
def test_only_a_server_that_cannot_reach_the_store_gets_a_copy(machines, tmp_path):
    machines.patch.setenv("MLFLOW_TRACKING_URI", machines.url)
    run_study(tmp_path, "same store", seeds=[5])
    assert not copies(machines, only_model(machines, "same store"))

    machines.elsewhere("laptop")
    machines.patch.setenv("MIXLAB_MLFLOW_MODELS", "off")
    plan = run_study(tmp_path, "own store", seeds=[6])
    assert "mixlab.model_uri" not in machines.runs("own store")["base seed=6"].data.tags
    machines.patch.delenv("MIXLAB_MLFLOW_MODELS")
    expected, uri = logits_of(*log(plan).runs), only_model(machines, "own store")
    assert len(copies(machines, uri)) == 1
    run_study(tmp_path, "own store", seeds=[6, 7])
    assert (
        machines.runs("own store")["base seed=6 (revision 2)"].data.tags["mixlab.model_uri"] == uri
    )

    machines.patch.setenv("MIXLAB_MLFLOW_MODELS", "link")
    run_study(tmp_path, "links alone", seeds=[6])
    assert not copies(machines, linked := only_model(machines, "links alone"))
    assert torch.equal(logits_at(linked), expected)
    shutil.rmtree(tmp_path / "laptop")
    assert torch.equal(logits_at(uri), expected)


def test_each_last_phase_is_a_model_with_its_own_scores(machines, tmp_path):
    further = {"mixture": {"shares": {"text": 1}, "tokens": 256}}
    phases = {"a": further, "b": further | {"adapter": "lora"}}
    (run,) = run_study(tmp_path, "leaves", phases=phases).runs
    expected = {name: logits_of(run, phase=name) for name in phases}
    machines.elsewhere()
    (child,) = machines.runs("leaves").values()
    logged = {m.name: m for m in MlflowClient().search_logged_models([child.info.experiment_id])}
    assert logged.keys() == {"model-a", "model-b"}
    for name in phases:
        assert {m.key for m in logged[f"model-{name}"].metrics} == {
            f"{name}/bpb/text",
            f"{name}/bpb/code",
        }
        assert torch.equal(logits_at(logged[f"model-{name}"].model_uri), expected[name])


def test_a_models_code_runs_only_when_it_is_trusted(machines, tmp_path):
    write_code(tmp_path, {"ideas.py": BLOCKS})
    (run,) = run_study(tmp_path, "own code", plugins="ideas.py", model=MODEL).runs
    expected, uri = logits_of(run, trust_code=True), only_model(machines, "own code")
    mlflow.register_model(uri, "own code")
    command("delete", "own code", "--yes")
    machines.elsewhere()
    with pytest.raises(InputError, match=r'model_config=\{"trust_code": True'):
        logits_at(uri)
    assert torch.equal(logits_at(uri, trust_code=True), expected)


def test_winners_are_tagged_and_trials_have_no_models(machines, tmp_path):
    run_study(tmp_path, "tuned", seeds=[9], tune={"train.lr": [0.001, 0.01]})
    (tuning,), runs = mixlab.results("tuned").tuning, [*machines.runs("tuned").values()]

    def ids(tag, value="true"):
        return [r.data.tags["mixlab.run_id"] for r in runs if r.data.tags.get(tag) == value]

    assert ids("mixlab.winner") == ids("mixlab.role", "reported") == tuning.runs
    assert ids("mixlab.chosen") == tuning.ranking[0].runs
    assert len(ids("mixlab.role", "trial")) == 2
    (logged,) = MlflowClient().search_logged_models([runs[0].info.experiment_id])
    assert (logged.tags["mixlab.winner"], [logged.tags["mixlab.run_id"]]) == ("true", tuning.runs)


@pytest.mark.long
def test_an_interrupted_model_is_finished_and_not_logged_twice(machines, tmp_path):
    plan = recorded(write_study(tmp_path, name="interrupted", seeds=[8], **BRIEF))
    results = mixlab.results("interrupted")
    with machines.patch.context() as patch:
        patch.delattr(MlflowClient, "finalize_logged_model")
        (logger := MlflowLogger(plan, results.id, 1)).close(results)
    assert "MLflow could not be brought up to date" in logger.failure
    (run,), (child,) = log(plan).runs, machines.runs("interrupted").values()
    (logged,) = MlflowClient().search_logged_models([child.info.experiment_id])
    assert (str(logged.status), len(logged.metrics)) == ("READY", 2)
    assert torch.equal(logits_at(logged.model_uri), logits_of(run))


@pytest.mark.long
def test_an_imported_model_keeps_its_tokens_and_survives_mlflows_gc(machines, tmp_path):
    published_model(tmp_path / "model", "qwen2")
    model = {"from": "model", "context": 64}
    (run,) = run_study(tmp_path, "imported", model=model, mixture=None, train={}).runs
    (decoder, tokenizer), uri = mixlab.load_model(run.id), only_model(machines, "imported")
    machines.elsewhere()
    loaded = mlflow.pyfunc.load_model(uri).unwrap_python_model()
    assert torch.equal(loaded.decoder.logits(TOKENS), decoder.logits(TOKENS))
    assert loaded.tokenizer.conventions == tokenizer.conventions

    machines.on_server()
    MlflowClient().delete_logged_model(model_id := uri.removeprefix("models:/"))
    options = ["--backend-store-uri", machines.database, "--logged-model-ids", model_id]
    subprocess.run([sys.executable, "-m", "mlflow", "gc", *options], cwd=tmp_path, check=True)
    assert not [*machines.home.glob(f"mlflow/**/{model_id}/artifacts")]
    assert torch.equal(logits_of(run), decoder.logits(TOKENS))


@pytest.mark.long
def test_a_plain_mlflow_server_gets_its_copy_once_it_is_up(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url := f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    plan, results = recorded(write_study(tmp_path, **BRIEF)), mixlab.results("small")
    (logger := MlflowLogger(plan, results.id, 1)).close(results)
    assert "MLflow could not be brought up to date" in logger.failure
    command("gc", "--delete")  # A server that has copies need not be up.

    options = ["--backend-store-uri=sqlite:///theirs.db", f"--port={port}", "--workers=1"]
    environment = service_environment() | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    del environment["MLFLOW_TRACKING_URI"]
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", *options], cwd=tmp_path, env=environment
    )

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    try:
        wait_until(is_up, server)
        expected, (child,) = logits_of(*log(plan).runs), Tracked(url)("small", "run").values()
        monkeypatch.setenv("MIXLAB_HOME", str(tmp_path / "elsewhere"))
        mlflow.register_model(child.data.tags["mixlab.model_uri"], "theirs")
        assert torch.equal(logits_at("models:/theirs/1"), expected)
    finally:
        kill_all(server)
