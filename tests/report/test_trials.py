"""A tuning's trials as tables and plots, and its winners as a study of their own."""

import csv
import json

import pytest

import mixlab
from mixlab.analysis.tuning import Trial, TunedRange, Tuning
from mixlab.lineage.recorder import StudyRecorder
from mixlab.lineage.results import read_scores
from mixlab.report.page import render_report
from mixlab.report.panels import PlotStyle
from mixlab.report.paper.files import export_study
from mixlab.report.paper.selection import select
from mixlab.report.summary import study_summary
from mixlab.report.tuning.plots import trial_plots
from mixlab.report.tuning.tables import ranking_table
from tests.commands import as_json, command
from tests.examples import recorded, write_study

BRIEF = {
    "sources": {"text": "text.jsonl"},
    "mixture": {"shares": {"text": 1}, "tokens": 512},
    "evals": [{"max_bytes": 200}],
}
GRID = {"train.lr": [1e-6, 0.02]}


def halved():
    def trial(rate, schedule, score, **more):
        values = {"train.lr": rate, "train.schedule": schedule}
        return Trial(values=values, score=score, tokens=1000, **more)

    trials = [
        trial(0.001, "cosine", 1.9, fraction=1 / 3),
        trial(0.1, "cosine", None, status="diverged"),
        trial(0.003, "linear", 2.1),
        trial(0.01, "cosine", 2.0),
        trial(0.05, "linear", None, status="unfinished"),
    ]
    ranges = {"train.lr": TunedRange(low=1e-3, high=0.1, log=True)}
    return Tuning(arm="base", chosen=trials[3].values, trials=trials, ranges=ranges)


def test_a_stopped_trial_ranks_below_longer_ones_and_a_short_table_counts_the_rest():
    table = ranking_table(halved(), 3)
    assert [[row[0], row[1], row[4], row[6]] for row in table.rows] == [
        [1, "0.01", "100%", "winner"],
        [2, "0.003", "100%", ""],
        [3, "0.001", "33.3%", ""],
    ]
    assert table.note.endswith("2 more, of which 1 diverged.")


def test_a_plot_tells_the_winner_the_rungs_and_divergence_apart():
    rate, schedule = (panel.axes[0] for panel in trial_plots(halved(), PlotStyle({})))
    marks = {line.get_marker(): line.get_xdata()[0] for line in rate.lines[2:]}
    assert marks == {"*": 0.01, "o": 0.003, "s": 0.001, "x": 0.1}
    assert (rate.get_xscale(), rate.get_ylim()[0] > 1.8) == ("log", True)
    assert [label.get_text() for label in schedule.get_xticklabels()] == ["cosine", "linear"]


def written(tmp_path, file="best/best.yaml", scale=None, **design):
    """The study's results, and the plan of its winners, which must be the same runs."""
    path = write_study(tmp_path / "own", **BRIEF | design)
    plan = recorded(mixlab.load(path, scale=scale))
    found = as_json("results", "small", "--write", tmp_path / file)
    best = mixlab.plan(found["file"])
    assert sorted(run.id for run in best.runs) == sorted(run["id"] for run in found["runs"])
    assert (best.pending, best.study.name, best.study.tuned) == ([], "small-best", {})
    return plan, best


def test_one_winner_goes_into_the_base_settings_and_the_trials_are_shown(tmp_path):
    scales = {"long": {"mixture.tokens": 1024, "tune": None}}
    design = {"vary": {"model.width": [32, 16]}, "scales": scales}
    plan, best = written(tmp_path, tune={"train.lr": [1e-6, 1e30, 0.02]}, **design)
    data = best.study.base.document.data
    assert (data["train"]["lr"], data["vary"]) == (0.02, design["vary"])
    assert data["sources"] == {"text": "../own/text.jsonl"}
    assert data["scales"] == {"long": {"mixture.tokens": 1024}}
    assert "exists" in command("results", "small", "--write", tmp_path / "own", status=2)[1]

    results = mixlab.results("small")
    frame = results.trials_frame()
    assert frame["train.lr"].tolist() == [0.02, 1e-6, 1e30] * 2
    assert frame["winner"].tolist() == [True, False, False] * 2
    assert frame["rank"].isna().tolist() == (frame["status"] == "diverged").tolist()
    texts = command("results", "small")[0], study_summary(results, {}), render_report(plan, results)
    for text in texts:
        assert "Trials of width=16" in text
        assert f"{frame['score'][4]:.4f}" in text
    out, study = tmp_path / "out", read_scores(results.id)
    export_study(out, results, study, select(study, arms="width=16"), "")
    assert (out / "figures/trials-width-16-train-lr.pdf").exists()
    exported = csv.DictReader((out / "trials.csv").read_text().splitlines())
    assert [row["winner"] for row in exported] == ["true", "false", "false"] * 2
    rows = (out / "trials.md").read_text().splitlines()[2:]
    assert [row.split(" | ")[2] for row in rows] == ["0.02", "1e-06", "1e+30"]


def test_each_arm_keeps_its_own_winner_and_baseline(tmp_path):
    gist = {"model.attention": {"kind": "gist", "window": 8}}
    clip, train = {"train.clip": [1e-12, 1]}, {"batch": 4, "lr": 0.01, "clip": 1}
    arms = [
        {"name": "fixed", "set": gist, "tune": None},
        {"name": "tuned", "like": "fixed", "tune": GRID | clip, "baseline": "fixed"},
    ]
    vary = {"model.attention": ["full", "gist"]}
    _, best = written(tmp_path, "own/best.json", arms=arms, vary=vary, train=train)
    assert [(arm.name, arm.settings.train.lr, arm.baseline) for arm in best.study.arms] == [
        ("fixed attention=full", 0.01, None),
        ("fixed attention=gist", 0.01, "fixed attention=full"),
        ("tuned attention=full", 0.02, "fixed attention=full"),
        ("tuned attention=gist", 0.02, "fixed attention=gist"),
    ]
    assert best.study.arms[-1].values["train.clip"] == train["clip"]
    assert json.loads(best.study.text)["sources"] == BRIEF["sources"]


def test_the_scale_is_applied_and_a_task_that_chose_is_not_reported(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/quiz.csv").write_text("question,A,B,answer\nthe,people,x,A\nof,our,x,A\n")
    tune = {"trials": 2, "vary": GRID, "metric": "quiz/likelihood"}
    design = {"evals": ["quiz.csv", *BRIEF["evals"]], "scales": {"short": {"mixture.tokens": 256}}}
    _, best = written(tmp_path, scale="short", tune=tune, **design)
    assert [*best.runs[0].evals] == ["bpb/text"]


@pytest.mark.parametrize(("tune", "why"), [({}, "has no `tune`"), (GRID, "has no winners yet")])
def test_a_study_without_winners_writes_nothing(tmp_path, tune, why):
    StudyRecorder(mixlab.plan(write_study(tmp_path, **BRIEF, tune=tune))).close("cancelled", None)
    assert why in command("results", "small", "--write", tmp_path / "best.yaml", status=2)[1]
    assert not (tmp_path / "best.yaml").exists()
    assert len(mixlab.results("small").trials_frame()) == len(tune.get("train.lr", ()))
