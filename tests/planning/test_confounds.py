import csv
from pathlib import Path
from xml.etree import ElementTree

import pyarrow.parquet as pq
import pytest
from sqlalchemy import select

import mixlab
from mixlab.analysis.score_table import compare_table
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import AttemptRow
from mixlab.lineage.recorder import StudyRecorder
from mixlab.report.finalize import StudyEnding, finalize_study, write_report
from tests.commands import as_json, command
from tests.examples import recorded, stored, write_jsonl, write_study


def differing(confounds):
    found = {}
    for confound in confounds:
        found.setdefault(confound.arm, set()).add(confound.what)
    return found


def test_the_plan_lists_what_differs_beyond_what_was_varied(tmp_path):
    arms = {
        "base": {},
        "rate": {"train.lr": 0.02},
        "additive": {"mixture.hold": "text"},
        "batch": {"train.batch": 8},
        "long": {"mixture.tokens": 100_000},
        "wide": {"model.width": 64},
        "bpe": {"tokenizer": {"kind": "bpe", "vocab_size": 300}},
    }
    path = write_study(tmp_path, arms=[{"name": name, "set": own} for name, own in arms.items()])
    assert differing(mixlab.plan(path).confounds) == {
        "additive": {"tokens", "steps", "FLOPs"},
        "batch": {"steps"},
        "long": {"steps", "FLOPs", "epochs of text", "epochs of code"},
        "wide": {"FLOPs"},
        "bpe": {"parameters", "FLOPs"},
    }
    assert "epochs of code" in command("plan", path)[0]


def test_a_tokenizer_that_follows_a_varied_source_is_a_confound(tmp_path):
    bpe, vary = {"kind": "bpe", "vocab_size": 300}, {"sources.code": ["code.jsonl", "text.jsonl"]}
    plan = mixlab.plan(write_study(tmp_path, tokenizer=bpe, vary=vary))
    assert [confound.what for confound in plan.confounds] == ["tokenizer"]


def test_arms_can_be_matched_by_flops(tmp_path):
    mixture = {"shares": {"code": 0.5, "text": "rest"}, "tokens": "100k"}
    plan = mixlab.plan(
        write_study(tmp_path, mixture=mixture, vary={"model.width": [32, 64]}, match="flops")
    )
    narrow, wide = plan.to_dict()["runs"]
    assert wide["flops"] == pytest.approx(narrow["flops"], rel=0.005)
    assert {"tokens", "steps"} <= (listed := differing(plan.confounds)["width=64"])
    assert "FLOPs" not in listed


def test_the_seeds_of_weights_and_of_order_vary_apart(tmp_path):
    def steps(**fixed):
        runs = mixlab.plan(write_study(tmp_path, seeds=2, randomness=fixed)).runs
        return [(run.train.step.init, run.train.step.seed) for run in runs]

    assert steps() == [(None, 0), (None, 1)]
    assert steps(init=7) == [(7, 0), (7, 1)]
    assert steps(order=7) == [(0, 7), (1, 7)]
    plan = recorded(
        write_study(tmp_path, vary={"randomness.init": [0, 1], "randomness.order": [0, 1]})
    )
    assert len({run.metrics["bpb/text"] for run in mixlab.results("small").runs}) == len(plan.runs)


def test_each_arm_is_compared_at_its_own_best_rate_on_other_documents(tmp_path):
    write_study(tmp_path)
    write_jsonl(tmp_path / "text.jsonl", (f"law {n} of the people " * 9 for n in range(400)))
    mixture, sources = {"shares": {"text": 1}, "tokens": 4096}, {"text": "text.jsonl"}
    design = {"vary": {"model.width": [16, 32]}, "tune": {"train.lr": [1e-6, 0.02, 1e-5]}}
    plan = recorded(write_study(tmp_path, sources=sources, mixture=mixture, seeds=2, **design))
    found = mixlab.results("small")
    assert [(e.metric, e.arm, e.baseline) for e in found.effects] == [
        ("bpb/text", "width=32 lr=0.02", "width=16 lr=0.02")
    ]
    assert (len(found.trial_runs), len(found.runs), len(found.slopes)) == (6, 4, 1)
    assert (
        "Tuning chose width=16 lr=0.02, of 3 candidates. Its train.lr is at the edge"
        in found.notes[0]
    )

    def scored(metric):
        node = next(run.evals[metric] for run in plan.runs if metric in run.evals)
        with stored(plan, node).open_folder() as folder:
            return set(pq.read_table(folder / "documents.parquet")["id"].to_pylist())

    assert scored("tuning/text")
    assert scored("tuning/text").isdisjoint(scored("bpb/text"))


def test_the_report_opens_with_findings_hides_no_run_and_exports(tmp_path):
    earlier = recorded(write_study(tmp_path, vary={"train.lr": [0.03, 1e30]}))
    name = "=cmd|<b>$x$"
    arms = [{"name": name, "vary": {"mixture.shares.code": [0, 0.5, 1]}}]
    plan = recorded(write_study(tmp_path, arms=arms, seeds=2))
    with transaction() as session:
        attempt = session.scalar(select(AttemptRow).filter_by(step_key=plan.runs[-1].train.key))
        other = attempt.origin["hardware"] | {"device": "cuda", "processor": "other"}
        attempt.origin = attempt.origin | {"hardware": other}
    record = StudyRecorder(plan)
    failed = AttemptRow(id="a", step_key=plan.runs[0].train.key, study_id=record.id)
    failed.status, failed.error, failed.origin = "failed", "no room", {}
    with transaction() as session:
        session.add(failed)
    found = write_report(record, finalize_study(record, StudyEnding()))
    record.close("finished", None)

    assert differing(found.confounds) == {f"{name} code=1": {"hardware"}}
    page = Path(found.report).read_text()
    parts = ["Findings", "Dose and response", "Task by task", "Confounds", "Study file"]
    assert sorted(parts, key=lambda part: page.index(f"<h2>{part}")) == parts
    assert all(text in page for text in [*(run.id for run in earlier.runs), "diverged", "no room"])
    assert "<b>" not in page

    files = [Path(file) for file in as_json("report", "small", tmp_path / "out")["files"]]
    assert {"effects.csv", "slopes.md", "other-revisions.tex"} <= {file.name for file in files}
    figures = [ElementTree.parse(file) for file in files if file.suffix == ".svg"]
    assert len(figures) == page.count("<svg")
    assert name in "".join(figures[0].getroot().itertext())
    with (tmp_path / "out" / "effects.csv").open() as file:
        assert next(csv.DictReader(file))["Arm"] == f"'{name} code=0.5"
    again = compare_table(tmp_path / "out" / "runs.csv")
    assert [slope.slope for slope in again.slopes] == [slope.slope for slope in found.slopes]
