"""The verdicts and findings of studies that really ran."""

from pathlib import Path

import pytest
from sqlalchemy import select

import mixlab
from mixlab.analysis.score_table import compare_table
from mixlab.errors import InputError
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import AttemptRow, RunRow
from mixlab.lineage.recorder import StudyRecorder
from mixlab.report.export import export_results
from mixlab.report.finalize import StudyEnding, finalize_study, write_report
from mixlab.report.paper.files import run_table
from mixlab.report.suggestion import SuggestionGoal, suggest_from_study
from mixlab.report.summary import study_summary
from tests.examples import do_steps, published_model, recorded, write_study

BRIEF = {
    "mixture": {"shares": {"text": 1}, "tokens": 1024},
    "sources": {"text": "text.jsonl"},
    "evals": [{"max_bytes": 200}],
}


def study(tmp_path, **changes):
    return write_study(tmp_path, **BRIEF | changes)


def report_of(plan):
    found = write_report(record := StudyRecorder(plan), finalize_study(record, StudyEnding()))
    record.close(found.status, None)
    return Path(found.report).read_text()


def test_scores_along_the_way_are_compared_at_equal_tokens(tmp_path):
    mixture, evals = {"shares": {"text": 1}, "tokens": 2048}, [{"every": 2, "max_bytes": 200}]
    plan = recorded(study(tmp_path, mixture=mixture, evals=evals, vary={"train.batch": [4, 8]}))
    found = mixlab.results("small")
    small, large = found.runs
    assert small.tokens_at == {"step-2": 512, "step-4": 1024, "step-6": 1536}
    effects = {effect.metric: effect.difference for effect in found.effects}
    assert effects == {
        "bpb/text": large.metrics["bpb/text"] - small.metrics["bpb/text"],
        "bpb/text/tokens-1024": large.metrics["bpb/text/step-2"] - small.metrics["bpb/text/step-4"],
    }
    assert [slope.metric for slope in found.slopes] == [*effects]
    assert not any("dropped" in note for note in found.notes)
    export_results(tmp_path / "out", {"runs": run_table(found)})
    again = compare_table(tmp_path / "out" / "runs.csv")
    assert {effect.metric: effect.difference for effect in again.effects} == effects
    assert ">step<" not in report_of(plan)


def test_tokens_along_the_way_follow_each_branchs_batches(tmp_path):
    phases = {
        name: {"mixture": BRIEF["mixture"], "train": {"batch": batch, "lr": 0.01}}
        for name, batch in {"a": 4, "b": 8}.items()
    }
    StudyRecorder(mixlab.plan(study(tmp_path, phases=phases, evals=[{"every": 5}]))).close(
        "failed", None
    )
    assert mixlab.results("small").runs[0].tokens_at == {"a/step-5": 1280, "b/step-5": 1536}


def test_unfinished_tuning_gives_no_choice_and_no_verdict(tmp_path):
    design = {"vary": {"model.width": [16, 32]}, "seeds": 2}
    do_steps(study(tmp_path, tune={"train.lr": [0.001]}, **design))
    plan = mixlab.plan(study(tmp_path, tune={"train.lr": [0.001, 0.02]}, **design))
    (record := StudyRecorder(plan)).update_runs(None, {}, "cancelled")
    record.close("cancelled", None)
    found = mixlab.results("small")
    assert {run.status for run in found.trial_runs} == {"finished", "cancelled"}
    assert [(each.chosen, each.trials[1].status) for each in found.tuning] == [
        (None, "unfinished")
    ] * 2
    assert (found.effects, found.slopes) == ([], [])
    assert [text.partition(" runs")[0] for text in found.findings] == [
        "Tuning is unfinished: 2 of 4"
    ]
    assert "Tuning chose" not in report_of(plan)
    with pytest.raises(InputError, match="Tuning is unfinished"):
        suggest_from_study("small", SuggestionGoal(metric="bpb"))


def test_an_arm_that_lost_a_seed_gets_that_as_its_finding(tmp_path):
    recorded(study(tmp_path, vary={"train.lr": [1e-6, 0.02]}, seeds=4, primary="bpb/text"))
    assert "bpb/text is lower" in mixlab.results("small").findings[0]
    with transaction() as session:
        session.scalar(select(RunRow).filter_by(name="lr=0.02 seed=3")).status = "diverged"
    found = mixlab.results("small")
    assert [(each.verdict, each.withheld_because) for each in (*found.effects, *found.slopes)] == [
        ("cannot tell", "a run diverged")
    ] * 2
    assert [text.partition(",")[0] for text in found.findings] == [
        "lr=0.02 diverged in 1 of 4 seed(s)"
    ]


def test_primary_metrics_are_checked_in_the_plan_and_are_in_no_key(tmp_path):
    (tmp_path / "t.csv").write_text("question,answer\nwho,we\n")

    def ids(*primary):
        path = study(tmp_path, evals=["bpb", "t.csv"], primary=primary)
        return [run.id for run in mixlab.plan(path).runs]

    assert ids("bpb/text", "t/likelihood") == ids()
    for wrong, right in {"bpb/txet": "bpb/text", "t/acuracy": "t/accuracy"}.items():
        with pytest.raises(InputError, match=f"no run ends with a metric '{wrong}'.*'{right}'"):
            ids(wrong)


def test_another_analysis_trains_nothing_and_is_stored_with_its_revision(tmp_path):
    design = {"vary": {"train.lr": [0.01, 0.0101, 0.0102]}, "seeds": 2}
    before = recorded(study(tmp_path, **design))
    paired = mixlab.results("small")
    analysis = {"variance": "pooled", "within": {"bpb/text": 0.5}}
    plan = mixlab.plan(study(tmp_path, analysis=analysis, **design))
    assert (plan.pending, [run.id for run in plan.runs]) == ([], [run.id for run in before.runs])
    page, found = report_of(plan), mixlab.results("small")
    assert (found.revision, found.analysis.model_dump()) == (2, analysis)
    frame = found.effects_frame()
    assert [*frame.verdict, *frame.pooled] == ["same", "same", True, True]
    interval = f"{frame.verdict_low[0]:+.4f} to {frame.verdict_high[0]:+.4f}"
    assert all(interval in text for text in (page, study_summary(found, {})))
    assert ("pooled over the arms" in page, "Signal/noise" in page) == (True, True)
    assert mixlab.results(paired.id).effects == paired.effects != found.effects


def test_arms_that_score_one_model_are_not_pooled(tmp_path):
    vary = {"evals.bpb.quantize": [None, "w8", "w4"]}
    recorded(study(tmp_path, vary=vary, seeds=2, analysis={"variance": "pooled"}))
    found = mixlab.results("small")
    assert [effect.pooled for effect in found.effects] == [False, False]
    assert any("was not pooled" in note for note in found.notes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"analysis": {"within": {"bpb/txet": 1}}}, "'bpb/txet'. Did you mean 'bpb/text'"),
        ({"analysis": {"within": {"bpb/text": 0}}}, "within.bpb/text: .*greater than 0"),
        ({"analysis": {"within": {"bpb/text": "1%"}}}, "Write a number"),
        ({"analysis": {"within": 0.05}}, "Write a mapping"),
        ({"analysis": {"variance": "pool"}}, "Did you mean 'pooled'"),
        ({"vary": {"analysis.variance": ["paired", "pooled"]}}, "cannot differ between arms"),
    ],
)
def test_a_wrong_analysis_is_refused_in_the_plan(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        mixlab.plan(study(tmp_path, **changes))


def test_draws_on_a_log_scale_give_a_slope_on_one(tmp_path):
    drawn = {"draws": 3, "vary": {"train.lr": {"low": 1e-4, "high": 1e-2, "log": True}}}
    plan = recorded(study(tmp_path, random=drawn))
    assert [slope.scale for slope in mixlab.results("small").slopes] == ["log10"]
    page = report_of(plan)
    assert ("log10(train.lr)" in page, "mathdefault" in page) == (True, False)


def test_a_run_that_ends_worse_than_it_began_is_a_finding(tmp_path):
    mixture = {"shares": {"text": 1}, "tokens": 8192}
    phases = {"more": {"mixture": BRIEF["mixture"]}}
    vary = {"phases.more.train.lr": [0.001, 0.2]}
    recorded(study(tmp_path, mixture=mixture, phases=phases, vary=vary))
    found = mixlab.results("small")
    assert {run.status for run in found.runs} == {"finished"}
    assert found.runs[1].metrics["bpb/text"] > found.runs[0].metrics["bpb/text"]
    worse = [text.partition(" ended worse")[0] for text in found.findings if "worse" in text]
    assert worse == ["lr=0.2"]


def test_an_arm_that_does_not_train_has_no_hardware_to_differ_in(tmp_path):
    model = {"from": str(published_model(tmp_path / "model")), "context": 64}
    arms = [{"name": "published", "set": {"mixture": None}}, {"name": "trained"}]
    plan = recorded(study(tmp_path, model=model, arms=arms))
    with transaction() as session:
        attempt = session.scalar(select(AttemptRow).filter_by(step_key=plan.runs[0].train.key))
        attempt.origin = attempt.origin | {"hardware": {"processor": "other"}, "code_version": "0"}
    differing = {confound.what for confound in mixlab.results("small").confounds}
    assert differing == {"tokens", "steps", "FLOPs"}
