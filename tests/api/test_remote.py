"""Commands and the Python API read a server's studies from an empty home."""

import hashlib
import io
import json
import os
import pickle
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import psutil
import pytest
import torch

import mixlab
from mixlab.lineage.recorder import StudyRecorder
from mixlab.remote import excerpt
from mixlab.report.finalize import StudyEnding, finalize_study
from mixlab.report.study_results import StudyResults
from mixlab.storage.reports import store_report
from tests.api.server import ApiProcess
from tests.commands import as_json, command
from tests.examples import recorded, write_study
from tests.stand_in import StandInServer
from tests.usercode.ideas import BLOCKS, MODEL, write_code, write_quiz

MIXTURE = {"shares": {"code": 0.5, "text": "rest"}, "tokens": 512}
IDS = torch.arange(24)[None]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A server with a sweep of mixtures, and a study that has phases, an adapter and own code."""
    data = (folder := tmp_path_factory.mktemp("lab")) / "data"
    settings = {"MIXLAB_HOME": str(folder / "home"), "MIXLAB_DATA_ROOTS": str(data)}
    server = ApiProcess(settings)
    server.home, server.data = folder / "home", data
    marked = f"{BLOCKS}\nimport os\nopen(f'{folder}/imported-by-{{os.getpid()}}', 'w').close()\n"
    write_code(data, {"ideas.py": marked})
    evals = [{"max_bytes": 400, "every": 1}, write_quiz(data)]
    with patch.dict(os.environ, settings):
        own = {"plugins": "ideas.py", "model": MODEL, "evals": evals[:1], "mixture": MIXTURE}
        own["tokenizer"] = {"kind": "bpe", "vocab_size": 300}
        own["phases"] = {"lora": {"adapter": "lora", "mixture": MIXTURE}}
        recorded(write_study(data, name="own", **own).rename(data / "own.json"))
        recorded(write_study(data, name="mix", mixture=MIXTURE))
        vary = {"mixture.shares.code": [0, 0.125, 0.25, 0.5, 0.75, 1]}
        study = write_study(data, name="mix", mixture=MIXTURE, evals=evals, vary=vary)
        record = StudyRecorder(recorded(study))
        finalize_study(record, StudyEnding())
        record.note(report=store_report("reports/mix.html", "<h1>mix</h1>"))
        record.close("finished", None)
        server.mix, server.own = mixlab.results("mix"), mixlab.results("own")
    yield server
    server.stop()


@pytest.fixture(autouse=True)
def _named(lab, monkeypatch, _environment):
    for name, value in lab.named.items():
        monkeypatch.setenv(name, value)


def on(lab):
    """Work in the server's own home."""
    return patch.dict(os.environ, {"MIXLAB_HOME": str(lab.home), "MIXLAB_API_URL": ""})


def logits(model, **options):
    decoder, tokenizer = mixlab.load_model(model, **options)
    with torch.no_grad():
        return decoder.logits(IDS).tolist(), tokenizer.encode("the people"), tokenizer.opening


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_commands_print_what_they_print_on_the_server(lab, home):
    for arguments in (
        ["list"],
        ["list", "mix"],
        ["status"],
        ["status", "own"],
        ["results", "mix@1"],
        ["results", lab.data / "own.json"],
        ["table", "mix", "--differences"],
        ["lineage", lab.mix.runs[0].id[:8]],
        ["lineage", "text.jsonl"],
    ):
        printed, said = command(*arguments, "--json", cwd=lab.data)
        assert f"from the server at {lab.url}" in said
        with on(lab):
            theirs, said = command(*arguments, "--json", cwd=lab.data)
        assert (json.loads(printed) | {"report": 0}, said) == (
            json.loads(theirs) | {"report": 0},
            "",
        )
    report = Path(as_json("results", "mix")["report"])
    assert (report.is_relative_to(home), report.read_text()) == (True, "<h1>mix</h1>")
    assert not (home / "lineage.db").exists()
    assert "Did you mean 'mix'" in command("results", "mic", status=2)[1]


@pytest.mark.long
def test_a_report_a_suggestion_and_an_export_have_the_servers_bytes(lab, tmp_path):
    def write(folder):
        command("suggest", "mix", "--metric", "bpb/text", "--write", folder / "confirm.yaml")
        command("report", "mix", folder / "report", "--metric", "bpb/text", "--arm", "*=0")
        command("export", f"{lab.mix.runs[1].id}@1", folder / "model")
        return files_in(folder)

    found = write(tmp_path / "here")
    with on(lab):
        assert found == write(tmp_path / "there")
    wanted = {
        "report/other-revisions.csv",
        "report/figures/curves-loss.svg",
        "model/provenance.json",
    }
    assert wanted <= found.keys()


def test_a_servers_winners_are_written_as_they_are_on_the_server(lab, tmp_path):
    tune, evals = {"train.lr": [1e-6, 0.02]}, [{"max_bytes": 200}]
    with on(lab):
        recorded(write_study(lab.data, name="tuned", mixture=MIXTURE, evals=evals, tune=tune))
        command("results", "tuned", "--write", tmp_path / "there.yaml")
    command("results", "tuned", "--write", tmp_path / "here.yaml")
    assert (tmp_path / "here.yaml").read_text() == (tmp_path / "there.yaml").read_text()
    assert mixlab.load(tmp_path / "here.yaml").arms[0].settings.train.lr == 0.02


def test_every_frame_is_the_servers(lab):
    found = pickle.loads(pickle.dumps(mixlab.results("mix")))
    for name in (name for name in vars(StudyResults) if name.endswith("_frame")):
        frame = getattr(found, name)()
        with on(lab):
            pd.testing.assert_frame_equal(frame, getattr(lab.mix, name)())
    assert "<table" in found._repr_html_()
    assert len(found.items_frame("quiz")) == 12


def test_a_model_needs_trust_for_its_code_which_the_server_never_imports(lab, tmp_path):
    run = lab.own.runs[0].id
    assert "--trust-code" in command("export", run, tmp_path / "out", status=2)[1]
    asked = [(run, None), (run, "main"), (f"{run[:8]}@1", None), (f"{run}@3", "lora")]
    found = [logits(name, phase=phase, trust_code=True) for name, phase in asked]
    with on(lab):
        assert found == [logits(name, phase=phase) for name, phase in asked]
    assert len({str(each) for each in found}) == len(asked)
    importers = {path.name for path in lab.home.parent.glob("imported-by-*")}
    assert importers == {f"imported-by-{os.getpid()}"}
    assert "libtorch" not in str(psutil.Process(lab.process.pid).memory_maps())
    assert "kept no weights of step 9" in command("generate", f"{run}@9", status=2)[1]


def test_an_export_has_its_provenance_and_a_study_that_imports_it_gives_it_back(lab):
    command("export", lab.mix.runs[0].id, first := lab.data / "exported")
    assert json.loads((first / "provenance.json").read_text())["study"]["name"] == "mix"
    with on(lab):
        study = {"model": {"from": str(first)}, "evals": str(lab.data / "quiz.jsonl")}
        (run,) = recorded({"name": "imported"} | study).runs
    assert logits(run.id) == logits(first)


def test_the_listed_files_make_a_folder_that_loads(lab, tmp_path):
    run = lab.own.runs[0].id
    for file in lab.http.get(f"/v1/runs/{run}/model", params={"phase": "lora"}).json()["files"]:
        (path := tmp_path / "model" / file["name"]).parent.mkdir(parents=True, exist_ok=True)
        assert path.write_bytes(lab.http.get(file["url"]).content) == file["size"]
        assert hashlib.sha256(path.read_bytes()).hexdigest() == file["sha256"]
    assert logits(tmp_path / "model", trust_code=True) == logits(run, trust_code=True)
    (tmp_path / "model" / "adapter.safetensors").unlink()
    with pytest.raises(mixlab.InputError, match=r"lacks adapter\.safetensors"):
        logits(tmp_path / "model", trust_code=True)

    def rows(route, key):
        files = lab.http.get(f"/v1/runs/{run}/{route}").json()["files"]
        return {
            f[key]: len(pd.read_parquet(io.BytesIO(lab.http.get(f["url"]).content))) for f in files
        }

    assert rows("curves", "phase") == {"main": 2, "lora": 4}
    assert all(rows("items", "evaluation")[metric] for metric in lab.own.runs[0].metrics)


def test_a_servers_run_is_scored_only_if_leaks_are_waived(lab):
    scoring = ("eval", lab.mix.runs[0].id, lab.data / "quiz.jsonl")
    assert "--leaks score" in command(*scoring, status=2)[1]
    assert as_json(*scoring, "--leaks", "score")["tasks"]["quiz"]["items"] == 2


def test_a_name_in_both_places_is_never_guessed(lab, tmp_path, monkeypatch):
    run = recorded(write_study(tmp_path, name="mix", mixture=MIXTURE, seeds=[7])).runs[0].id
    recorded(write_study(tmp_path, name="mine", mixture=MIXTURE, seeds=[7]))
    own = as_json("results", "mix", services={"MIXLAB_API_URL": ""})["id"]
    refusal = command("results", "mix", status=2)[1]
    assert (own in refusal, lab.mix.id in refusal) == (True, True)
    assert "from the server" in command("table", lab.mix.id)[1]
    for arguments in (("results", own), ("table", "mine"), ("lineage", run), ("generate", run)):
        assert "from this home" in command(*arguments)[1]
    assert "This home has 2 more" in command("list")[1]
    assert "from this home" in command("results", "mix", home=lab.home)[1]  # It is one study.

    monkeypatch.setenv("MIXLAB_API_TOKEN", "wrong")
    said = command("results", "mix")[1]
    assert ("from this home" in said, "refused the token" in said) == (True, True)
    assert "refused the token" in command("results", "own", status=1)[1]


def test_another_version_of_the_database_is_refused(monkeypatch):
    monkeypatch.setattr(excerpt, "HEAD", "9999")
    assert "Upgrade the server" in command("table", "mix", status=1)[1]


@contextmanager
def proxy(lab, change):
    """Stand between the client and the server. `change(path, body)` gives the bytes to send."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Range"]))
            answer = lab.http.get(self.path, headers=dict(self.headers))
            body = change(self.path, answer.content)
            is_json = "json" in answer.headers.get("Content-Type", "")
            self.send_response_only(answer.status_code)
            self.send_header("Content-Length", len(body if is_json else answer.content))
            self.end_headers()
            self.wfile.write(body)

    with StandInServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with patch.dict(os.environ, MIXLAB_API_URL=f"http://127.0.0.1:{server.server_port}"):
                yield asked
        finally:
            server.shutdown()


def test_a_download_resumes_and_is_then_kept(lab, monkeypatch):
    monkeypatch.setenv("MIXLAB_PATIENCE_SECONDS", "0")
    run, limits = lab.mix.runs[0].id, [1000, 0, 5000, None]

    def cut(path, body):
        return body[: limits.pop(0)] if path.endswith(".safetensors") else body

    with proxy(lab, cut) as asked:
        assert "No mixlab answers" in command("generate", run, status=1)[1]
        found = logits(run)
        assert logits(run) == found
    ranges = [part for path, part in asked if path.endswith(".safetensors")]
    assert ranges == [None, "bytes=1000-", "bytes=1000-", "bytes=6000-"]
    with on(lab):
        assert logits(run) == found


def test_changed_bytes_are_refused_and_not_kept(lab):
    def flip(path, body):
        return body[:-1] + bytes([body[-1] ^ 1]) if path.endswith(("tensors", "parquet")) else body

    with proxy(lab, flip):
        for read in (lambda: logits(lab.mix.runs[0].id), mixlab.results("mix").figures):
            with pytest.raises(mixlab.MixlabError, match="does not have the digest"):
                read()
    assert logits(lab.mix.runs[0].id)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"name":"architecture.json"', '"name":"../outside"'),
        ('"name":"architecture.json"', '"name":"{tmp}/outside"'),
        ('"sha256":"', '"sha256":"../outside'),
        ('"url":"/v1', '"url":"/elsewhere/v1'),
    ],
)
def test_a_listing_cannot_lead_out_of_the_clients_folder(lab, tmp_path, monkeypatch, old, new):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    new = new.replace("{tmp}", str(tmp_path)).encode()
    with proxy(lab, lambda _, body: body.replace(old.encode(), new)) as asked:
        assert "was refused" in command("generate", lab.mix.runs[0].id, status=1)[1]
    assert (len(asked), [*tmp_path.rglob("outside*")]) == (1, [])
