"""One grid through the real Prefect, Ray and MLflow, and then all that can be asked of it."""

import json
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import mixlab
from mixlab.flows import launch
from tests.commands import as_json, command
from tests.examples import write_study
from tests.views import flow_runs, of_flow_run, prefect

NAME = "<b>it's</b> $a$ {grid}"
GRID = {
    "name": NAME,
    "tokenizer": {"kind": "bpe", "vocab_size": 270},
    "vary": {
        "mixture.shares.code": [0, 0.5],
        "model.attention": ["full", {"kind": "gist", "window": 16}],
    },
    "seeds": 2,
    "compute": {"checkpoint_every": 5},
}


@pytest.fixture(scope="module")
def grid(tmp_path_factory, services):
    folder = tmp_path_factory.mktemp("grid")
    study = write_study(folder, **GRID)
    results = as_json("run", study, home=folder / "home", services=services)
    return SimpleNamespace(study=study, home=folder / "home", results=results)


@pytest.fixture(autouse=True)
def home(grid, services, monkeypatch):
    for name, value in (services | {"MIXLAB_HOME": str(grid.home)}).items():
        monkeypatch.setenv(name, value)
    return grid.home


def test_the_results_have_the_contracts_fields_and_code_helps_code(grid):
    results = grid.results
    assert (results["status"], len(results["runs"]), len(results["effects"])) == ("finished", 8, 6)
    run = results["runs"][4]
    assert run["arm"] == {"mixture.shares.code": 0.5, "model.attention": "full"}
    assert (run["seed"], run["cached"], run["resumed_from"]) == (0, False, None)
    assert run["tokens"] == {"text": 2048, "code": 2048}
    assert [run["id"] for run in results["runs"]] == [
        run.id for run in mixlab.plan(grid.study).runs
    ]
    scores = [run["metrics"]["bpb/code"] for run in results["runs"]]
    effect = results["effects"][4]
    assert (effect["metric"], effect["arm"]) == ("bpb/code", "code=0.5 attention=full")
    assert (effect["pairs"], effect["dropped"]) == (2, 0)
    assert effect["difference"] == pytest.approx((sum(scores[4:6]) - sum(scores[:2])) / 2)
    assert effect["low"] < effect["difference"] < -1
    assert as_json("results", NAME) == results
    assert "code=0.5 attention=full" in command("results", grid.study)[0]


def test_the_report_is_one_file_in_which_names_stay_text(grid):
    page = Path(grid.results["report"]).read_text()
    # Two doses, the slopes, two effects, two scores against time, and four panels of curves.
    assert page.count("<svg") == 11
    assert "&lt;b&gt;it&#39;s&lt;/b&gt; $a$ {grid}" in page
    assert not any(needle in page for needle in ("<b>", "<script", "src=", 'href="http'))


def test_prefect_ran_one_task_for_each_step(grid, services):
    (flow_run,) = flow_runs(services, NAME)
    assert flow_run["state_type"] == "COMPLETED"
    steps = [node.label for node in mixlab.plan(grid.study).nodes]
    tasks = of_flow_run(services, "task_runs", flow_run)
    assert sorted(task["name"] for task in tasks) == sorted(steps)
    assert {task["state_type"] for task in tasks} == {"COMPLETED"}
    assert flow_run["deployment_id"]  # without which its page has no Cancel or Pause
    ours = {"logs": {"flow_run_id": {"any_": [flow_run["id"]]}}}
    log = "\n".join(line["message"] for line in prefect(services, "logs/filter", ours))
    assert all(f"{step} finished in " in log for step in steps)
    assert all(finding in log for finding in grid.results["findings"])
    assert f"bpb {grid.results['runs'][0]['metrics']['bpb/code']:.4f}" in log
    assert "Finished in state" not in log
    (summary,) = (made["data"] for made in of_flow_run(services, "artifacts", flow_run))
    effect = grid.results["effects"][4]
    assert (
        f"| bpb/code | {effect['arm']} | {effect['baseline']} | {effect['difference']:+.4f} |"
        in summary
    )
    assert "&#60;b&#62;it's&#60;/b&#62; &#36;a&#36;" in summary
    assert f"[Report]({services['MIXLAB_MLFLOW_UI_URL']}/#/experiments/" in summary


def test_mlflow_has_parents_children_settings_curves_and_scores(grid, tracked, services):
    parents, children = tracked(NAME, "arm"), tracked(NAME, "run")
    assert (len(parents), len(children), len(tracked(NAME, "tokenize"))) == (4, 8, 2)
    assert {run.info.status for run in [*parents.values(), *children.values()]} == {"FINISHED"}
    for run in grid.results["runs"]:
        child = children[run["name"]]
        assert child.data.tags["mlflow.parentRunId"] == parents[run["arm_name"]].info.run_id
        assert child.data.metrics["bpb/code"] == run["metrics"]["bpb/code"]
        assert "reused" not in child.data.tags
        for metric in ("loss", "loss/text", "grad_norm"):
            steps = [point.step for point in tracked.history(child, metric)]
            assert sorted(steps) == list(range(256, 4097, 256))
    assert "loss/code" not in children["code=0 attention=full seed=0"].data.metrics
    assert child.data.params["model.attention"] == "gist"
    assert child.data.params["mixture.shares.code"] == "0.5"
    mean = statistics.fmean(run["metrics"]["bpb/text"] for run in grid.results["runs"][:2])
    assert parents["code=0 attention=full"].data.metrics["bpb/text"] == pytest.approx(mean)
    effect, shown = grid.results["effects"][4], parents["code=0.5 attention=full"].data.metrics
    assert shown["bpb/code/low"] < shown["bpb/code"] < shown["bpb/code/high"]
    assert [shown[f"bpb/code/effect{end}"] for end in ("", "_low", "_high")] == [
        effect[name] for name in ("difference", "low", "high")
    ]
    inputs = children["code=0 attention=full seed=0"].inputs.dataset_inputs
    assert {i.dataset.name: i.tags[0].value for i in inputs} == {"text": "training", "code": "eval"}
    assert child.data.tags["prefect.flow_run_url"].endswith(
        f"/v2/runs/flow-run/{flow_runs(services, NAME)[0]['id']}"
    )


def test_lineage_leads_from_scores_to_sources_code_and_hardware(grid):
    run = grid.results["runs"][-1]
    steps = as_json("lineage", run["id"][:8])["steps"]
    kinds = ["train", "tokenizer", "text_leaks", *["bpb", "documents", "tokenize", "pack"] * 2]
    assert sorted(step["kind"] for step in steps) == sorted(kinds)
    assert steps[0]["artifact"]["scores"] == {"bpb": run["metrics"]["bpb/code"]}
    by_key = {step["key"]: step for step in steps}
    for step in steps:
        inputs = {role: by_key[key]["artifact"]["digest"] for role, key in step["inputs"].items()}
        assert step["artifact"]["inputs"] == inputs
    (attempt,) = steps[2]["attempts"]
    assert (attempt["status"], attempt["hardware"]["device"]) == ("finished", "cpu")
    assert attempt["code_version"] in command("lineage", steps[2]["key"])[0]


def test_batch_names_the_documents_of_a_step(grid):
    run_id = grid.results["runs"][-1]["id"]
    sequences = as_json("batch", run_id, 15)["sequences"]
    assert sorted(sequence["source"] for sequence in sequences) == ["code", "code", "text", "text"]
    for sequence in sequences:
        lines = (grid.study.parent / f"{sequence['source']}.jsonl").read_text().splitlines()
        assert sum(part["end"] - part["start"] for part in sequence["documents"]) == 64
        for part in sequence["documents"]:
            assert part["text"].strip("\ufffd") in json.loads(lines[int(part["id"]) - 1])["text"]
    assert "step 0" in command("batch", run_id, 0)[0]
    assert "steps 0 to 15" in command("batch", run_id, 16, status=2)[1]


def test_the_python_api_gives_frames_and_models(grid):
    results = mixlab.results(NAME)
    frame = results.to_frame()
    assert frame["bpb/text"].tolist() == [run.metrics["bpb/text"] for run in results.runs]
    assert frame["mixture.shares.code"].tolist() == [0] * 4 + [0.5] * 4
    assert len(results.effects_frame()) == 6
    model, tokenizer = mixlab.load_model(frame["id"][0])
    ids = torch.tensor([tokenizer.eos, *tokenizer.encode("the people will of our nation")])
    assert torch.nn.functional.cross_entropy(model.logits(ids[None, :-1])[0], ids[1:]) < 4


def test_run_again_it_starts_nothing(grid, monkeypatch):
    monkeypatch.setattr(
        launch, "start_child", lambda *_, **__: pytest.fail("a process was started")
    )
    again = mixlab.run(grid.study)
    assert (again.revision, {run.cached for run in again.runs}) == (1, {True})
    assert [run.metrics for run in again.runs] == [run["metrics"] for run in grid.results["runs"]]


def test_another_study_reuses_the_runs_and_trains_only_its_new_seed(grid, tracked):
    study = json.loads(grid.study.read_text()) | {"name": "more", "seeds": 3}
    study["vary"] = {"mixture.shares.code": [0, 0.5]}
    study["sources"] = {name: grid.study.parent / path for name, path in study["sources"].items()}
    results = mixlab.run(study, progress=False)
    assert [run.cached for run in results.runs] == [True, True, False] * 2
    assert results.runs[0].metrics == grid.results["runs"][0]["metrics"]
    children = tracked("more", "run")
    for run in results.runs:
        assert ("reused" in children[run.name].data.tags) == run.cached
        assert len(tracked.history(children[run.name], "loss")) == 16
