"""The results' frames agree with the stored scores, and their settings have types."""

import csv
import re
from pathlib import Path

import pytest
from sqlalchemy import select

import mixlab
from mixlab.analysis.results import SIZES, TIMES
from mixlab.analysis.score_table import compare_table
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import RunRow, StepRow
from mixlab.lineage.recorder import StudyRecorder
from mixlab.report.export import export_results
from mixlab.report.paper.files import run_table
from tests.commands import command
from tests.examples import published_model, recorded, write_study

SETTINGS = ["train.lr", "mixture.tokens", "model.width", "model.qk_norm"]


def planned(tmp_path, **changes):
    """Record a study without running it, which is enough for its settings."""
    StudyRecorder(mixlab.plan(write_study(tmp_path, **changes))).close("cancelled", None)
    return mixlab.results("small")


def test_the_runs_have_typed_settings_and_sizes(paper):
    frame = paper.to_frame()
    assert list(frame)[:15] == ["arm", "seed", "id", "status", *SETTINGS, *SIZES, *TIMES]
    assert [dtype.kind for dtype in frame.dtypes[SETTINGS]] == ["f", "i", "i", "b"]
    assert frame.loc[0, SETTINGS].tolist() == [0.01, 1024, 32, False]
    assert frame.loc[6, [*SETTINGS, "tokens"]].tolist() == [0.01, 2000, 48, True, 2048]
    model, _ = mixlab.load_model(frame["id"][6])
    assert frame["parameters"][6] == sum(weight.numel() for weight in model.parameters())
    spent = paper.curves_frame().groupby("id")["flops"].sum()
    assert frame["flops"][6] == pytest.approx(spent[frame["id"][6]])


def test_settings_that_no_one_wrote_have_the_values_that_ran(tmp_path):
    changes = {
        "recipe": "muon",
        "model.width": 48,
        "model.attention": {"kind": "window", "window": "1k"},
        "model.context": 2048,
        "mixture.shares": {"code": 0.3, "text": "rest"},
        "sources.text.subset": 0.5,
        "sources.text.clean": ["duplicates"],
        "phases.more.train.batch": 2,
        "evals.bpb.max_bytes": "2k",
    }
    mixture = {"shares": {"text": 1}, "tokens": 8192}
    found = planned(
        tmp_path,
        model={"size": "25k", "context": 64},
        mixture=mixture,
        phases={"more": {"mixture": mixture}},
        arms=[{"name": "base"}, {"name": "other", "set": changes}],
    )
    frame = found.to_frame()
    expected = {
        "recipe": ["none", "muon"],
        "model.width": [32, 48],
        "model.attention": ["full", "window"],
        "mixture.shares.code": [0, 0.3],
        "mixture.shares.text": [1, 0.7],
        "sources.text.subset": [1, 0.5],
        "sources.text.clean": [(), ("duplicates",)],
        "phases.more.train.batch": [4, 2],
        "evals.bpb.max_bytes": [10**6, 2000],
    }
    assert {path: frame[path].tolist() for path in expected} == expected
    assert frame["model.attention.window"][1] == 1000
    assert found.settings_frame()["train.optimizer"].tolist() == ["adamw", "muon"]
    assert (len(found.curves_frame()), len(found.items_frame())) == (0, 0)
    assert "cancelled" in found._repr_html_()
    assert "No run of this study has a score" in command("table", "small", status=2)[1]


def test_a_published_models_settings_are_its_own(tmp_path):
    model = {"from": str(published_model(tmp_path / "model", rms_norm_eps=1e-3)), "context": 64}
    (settings,) = planned(tmp_path, model=model).settings_frame().to_dict("records")
    assert [settings[f"model.{key}"] for key in ("size", "ffn", "context")] == [None, 48, 64]


def test_settings_are_read_without_the_classes_of_their_kinds(tmp_path):
    found = planned(tmp_path, vary={"train.optimizer.beta1": [0.8, 0.9]})
    with transaction() as session:
        own = {"kind": "not_installed", "beta1": 0.5}
        for run in session.scalars(select(RunRow)):
            run.settings = run.settings | {"train": run.settings["train"] | {"optimizer": own}}
        for step in session.scalars(select(StepRow).filter_by(kind="train")):
            step.settings = step.settings | {"recipe": step.settings["recipe"] | {"optimizer": own}}
    assert found.to_frame()["train.optimizer.beta1"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("entry", ["score", "field"])
def test_a_setting_of_a_listed_filter_is_found_under_either_of_its_names(tmp_path, entry):
    clean = {"kind": "field", "field": "score", "min": 1, "missing": "keep"}
    sources = {"text": {"path": "text.jsonl", "clean": [clean]}, "code": "code.jsonl"}
    found = planned(tmp_path, sources=sources, vary={f"sources.text.clean.{entry}.min": [1, 2.5]})
    assert found.to_frame()["sources.text.clean.score.min"].tolist() == [1, 2.5]


def test_scores_during_training_and_at_its_end_share_a_frame(paper):
    run, frame = paper.runs[6], paper.scores_frame()
    own = frame[(frame["id"] == run.id) & (frame["metric"] == "bpb/code")].sort_values("step")
    assert own[["step", "tokens", "final", "value"]].to_numpy().tolist() == [
        [3, 768, False, run.metrics["bpb/code/step-3"]],
        [6, 1536, False, run.metrics["bpb/code/step-6"]],
        [8, 2048, True, run.metrics["bpb/code"]],
    ]


def test_items_add_up_to_the_metrics(paper):
    documents, items = paper.items_frame("bpb"), paper.items_frame("quiz")
    sums = documents.groupby(["id", "evaluation"])[["bits", "bytes"]].sum()
    finished = [run for run in paper.runs if run.status == "finished"]
    assert (sums["bits"] / sums["bytes"]).to_dict() == pytest.approx(
        {(run.id, name): run.metrics[name] for run in finished for name in ("bpb/text", "bpb/code")}
    )
    assert items.groupby("id")["likelihood"].mean().to_dict() == pytest.approx(
        {run.id: run.metrics["quiz/likelihood"] for run in finished}
    )
    assert items["item"].nunique() == 12
    assert len(paper.items_frame()) == len(documents) + len(items)
    assert set(paper.items_frame("bpb/text/step-6")["arm"]) == {"long_&wide"}
    with pytest.raises(mixlab.InputError, match="Did you mean 'quiz'"):
        paper.items_frame("quizz")


def test_curves_name_their_sources_in_every_branch_and_say_when_they_are_gone(tmp_path):
    def only(source):
        return {"mixture": {"shares": {source: 1}, "tokens": 512}, "train": {"lr": 0.01}}

    phases = {"a": only("text"), "b": only("code")}
    mixture, evals = only("code")["mixture"], [{"max_bytes": 200}]
    recorded(write_study(tmp_path, mixture=mixture, phases=phases, evals=evals))
    found = mixlab.results("small")
    frame = found.curves_frame()
    assert frame["phase"].tolist() == ["main", "main", "a", "a", "b", "b"]
    assert frame["step"].tolist() == [0, 1, 2, 3, 2, 3]
    assert frame["loss/text"].notna().tolist() == (frame["phase"] == "a").tolist()
    assert frame["loss/text"].fillna(frame["loss/code"]).tolist() == frame["loss"].tolist()
    assert set(found.scores_frame()["tokens"]) == {1024}

    command("gc", "--drop", "small", "--delete")
    for read in (found.curves_frame, found.items_frame):
        with pytest.raises(mixlab.MixlabError, match=r"of base seed=0 cannot be read.*dropped"):
            read()
    assert len(found.table().cells) == 4


def test_results_are_short_in_a_terminal_and_escaped_in_a_notebook(paper):
    assert repr(paper) == str(paper)
    assert repr(paper).startswith("<Results 'paper', revision 1: finished, 4 arm(s), 12 run(s), ")
    assert len(repr(paper)) < 100
    page = paper._repr_html_()
    assert all(text in page for text in ("<td>long_&amp;wide</td>", "<li>wild diverged in 3 of 3"))
    assert "long_&wide" not in page


def test_the_exported_runs_have_settings_that_compare_takes_for_no_metrics(paper, tmp_path):
    export_results(tmp_path, {"runs": run_table(paper)})
    first = next(csv.DictReader((tmp_path / "runs.csv").read_text().splitlines()))
    assert [first[path] for path in SETTINGS] == ["0.01", "1024", "32", "false"]
    paper.to_frame().to_csv(tmp_path / "frame.csv")
    for name in ("runs.csv", "frame.csv"):
        effects = compare_table(tmp_path / name).effects
        assert {effect.metric for effect in effects} == {effect.metric for effect in paper.effects}


@pytest.mark.usefixtures("paper")
def test_the_python_pages_frames_can_be_made():
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page.partition("## Results")[2], re.DOTALL)
    exec(examples[0], names := {"results": mixlab.results("paper")})
    assert names["losses"].shape[1] == 4
    assert "base" in names["by_document"]
