"""Searches and grids under `tune`: their rounds, their winners, and what they refuse."""

import json
import math
import subprocess
import sys

import pytest
from sqlalchemy import select

import mixlab
from mixlab.errors import InputError
from mixlab.lineage import queue
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import AttemptRow, RunRow, StepRow, StudyStepRow
from mixlab.lineage.overview.status import read_status
from mixlab.local.in_process import run_standalone
from mixlab.planning.tuning.tuner import Tuner
from mixlab.steps.models.train import Train
from mixlab.study.search import TUNING_SEED, Search
from tests.commands import as_json
from tests.examples import undisturbed, write_study

RATE = {"train.lr": {"low": 1e-3, "high": 1e-1, "log": True}}
BRIEF = {
    "sources": {"text": "text.jsonl"},
    "mixture": {"shares": {"text": 1}, "tokens": 1536},
    "evals": [{"max_bytes": 200}],
}


def study(folder, **changes):
    return write_study(folder, **BRIEF | changes)


def run(path, send=lambda event: None):
    return run_standalone(mixlab.plan(path), send, report=False)


def trainings():
    with transaction(write=False) as session:
        return len(session.scalars(select(AttemptRow).join(StepRow).filter_by(kind="train")).all())


def finish(tuner, loss):
    """Every turn of a whole search, given the loss of some values at a rung."""
    turns = []
    while asked := tuner.ask():
        for turn in asked:
            tuner.tell(turn, loss(tuner.candidates[turn.candidate], turn.rung))
        turns += asked
    return turns


def bowl(values, rung):
    return math.log10(values["train.lr"] / 0.02) ** 2


def test_a_search_reports_only_winners_resumes_and_keeps_its_trials(tmp_path, monkeypatch):
    arms = [{"name": "tuned"}, {"name": "fixed", "set": {"train.lr": 1e-3}, "tune": None}]
    design = {"arms": arms, "seeds": 2, "tune": {"trials": 6, "vary": RATE}}
    planned = mixlab.plan(path := study(tmp_path, **design)).to_dict()
    assert (len(planned["runs"]), planned["later_runs"]) == (4, 6)

    def stop_in_the_last_round(event):
        if event.get("round") == 3:
            raise KeyboardInterrupt

    stopped = run(path, stop_in_the_last_round)
    assert (stopped.status, stopped.effects, stopped.tuning[0].chosen) == ("cancelled", [], None)
    found = run(path)
    assert (found.status, found.id, trainings()) == ("finished", stopped.id, 10)
    (tuning,) = found.tuning
    assert (tuning.arm, tuning.chosen) == ("tuned", tuning.ranking[0].values)
    assert [trial.score for trial in tuning.trials] == [
        pytest.approx(each.metrics["tuning/text"]) for each in found.trial_runs
    ]
    assert {(each.seed, *each.metrics) for each in found.trial_runs} == {
        (TUNING_SEED, "tuning/text")
    }
    assert [(each.arm_name, each.seed, *each.metrics) for each in found.runs] == [
        (name, seed, "bpb/text") for name in (tuning.arm_name, "fixed") for seed in (0, 1)
    ]
    (effect,) = found.effects
    assert (effect.arm, effect.baseline, effect.withheld_because) == (
        "fixed",
        tuning.arm_name,
        None,
    )
    spent = sum(sum(each.tokens.values()) for each in (*found.runs, *found.trial_runs))
    assert spent == planned["cost"]["tokens"] == sum(t.tokens for t in tuning.trials) + 4 * 1536
    done = mixlab.plan(path)
    assert done.is_finished
    assert done.to_dict()["cost"]["flops"] == pytest.approx(planned["cost"]["flops"], rel=0.05)
    with transaction(write=False) as session:
        assert set(session.scalars(select(StudyStepRow.step_key))) == done.by_key.keys()
    assert [r.id for r in undisturbed(path, tmp_path / "other").runs] == [r.id for r in done.runs]

    fixed = {"train": {"batch": 4} | {"lr": tuning.chosen["train.lr"]}, "reserve_validation": True}
    assert mixlab.plan(study(tmp_path, **fixed)).runs[0].id == tuning.runs[0]

    more = mixlab.plan(
        study(tmp_path, **design | {"tune": {"trials": 7, "vary": RATE}, "seeds": 3})
    )
    assert [r.id for r in more.runs[:6]] == [r.id for r in found.trial_runs]
    assert [more.complete(r) for r in more.runs] == [True] * 6 + [False]


def test_halving_trains_whole_short_runs_and_a_divergence_only_loses(tmp_path):
    tune = {"vary": {"train.lr": [1e30, 1e-5, 1e-4, 0.01]}, "halving": 2}
    found = run(study(tmp_path, tune=tune, train={"batch": 4, "warmup": 2}))
    (tuning,) = found.tuning
    assert [(t.status, t.fraction, t.tokens) for t in tuning.trials] == [
        *(("diverged", 0.5, 768), ("finished", 0.5, 768)),
        *(("finished", 1, 2304), ("finished", 1, 2304)),
    ]
    assert (found.status, tuning.chosen) == ("finished", {"train.lr": 0.01})
    short = mixlab.plan(tmp_path / "study.json").runs[3].train.step
    rates = [short.recipe.lr_at(step, short.steps) for step in range(short.steps)]
    assert (short.recipe.warmup, rates) == (1, pytest.approx([0.01, 0.01, 0.001]))


def test_an_arm_whose_candidates_all_diverge_and_an_edge_are_findings(tmp_path):
    arms = [
        {"name": "wild", "tune": {"train.lr": [1e30]}},
        {"name": "low", "set": {"train.clip": 2}},
    ]
    found = run(study(tmp_path, arms=arms, tune={"train.lr": [1e-5, 1e-3]}))
    assert [(each.chosen, each.edges) for each in found.tuning] == [
        *((None, []), ({"train.lr": 1e-3}, ["train.lr"]))
    ]
    assert (found.status, [each.arm_name for each in found.runs]) == ("finished", ["low lr=0.001"])
    assert "Every candidate for wild diverged" in found.findings[-2]
    assert "edge of its range: train.lr = 0.001 for low" in found.findings[-1]


def test_a_trial_that_fails_is_no_loss_and_stops_the_search(tmp_path, monkeypatch):
    path, train = study(tmp_path, tune={"train.lr": [1e-5, 0.01]}), Train.run

    def fail_at_the_better_rate(self, ctx):
        if self.recipe.lr == 0.01:
            raise OSError("the machine went away")
        return train(self, ctx)

    with monkeypatch.context() as patch:
        patch.setattr(Train, "run", fail_at_the_better_rate)
        with pytest.raises(OSError, match="went away"):
            run(path)
    found = mixlab.results("small")
    assert (found.status, found.runs, found.tuning[0].chosen) == ("failed", [], None)
    assert [trial.status for trial in found.tuning[0].trials] == ["finished", "failed"]
    assert read_status("small")["later_runs"] == 1
    assert run(path).tuning[0].chosen == {"train.lr": 0.01}


def test_a_plan_that_is_behind_or_ahead_of_its_record_is_the_same_revision(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXLAB_DATA_ROOTS", str(tmp_path))
    early = mixlab.plan(path := study(tmp_path, tune={"train.lr": [1e-5, 0.01]}))
    queued = queue.submit(early)
    assert run(path).id == queued
    assert queue.plan_revision(queued).is_finished
    again = run_standalone(early, report=False)
    assert (again.id, again.status, len(again.runs), trainings()) == (queued, "finished", 1, 3)


def test_the_items_that_choose_are_not_reported(tmp_path):
    for name, words in {"dev": ["peace", "law"], "test": ["nation", "will"]}.items():
        items = [
            {"question": f"{n} of our", "choices": [w, "zq"], "answer": 0}
            for n, w in enumerate(words)
        ]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, items)))
    tune = {"vary": {"train.lr": [1e-6, 0.02]}, "metric": "dev/likelihood"}
    found = run(study(tmp_path, evals=["dev.jsonl", "test.jsonl"], tune=tune))
    scores = [each.metrics["dev/likelihood"] for each in found.trial_runs]
    (tuning,) = found.tuning
    assert [trial.score for trial in tuning.trials] == scores
    assert tuning.chosen == tuning.trials[scores.index(max(scores))].values
    assert {name.partition("/")[0] for name in found.metrics} == {"test"}
    assert {name.partition("/")[0] for name in found.trial_runs[0].metrics} == {"dev"}
    with pytest.raises(InputError, match="would be flattered"):
        mixlab.load(study(tmp_path, evals=["dev.jsonl"], tune=tune))


def test_a_bundle_of_a_search_reproduces_in_another_home(tmp_path):
    run(study(tmp_path, tune={"trials": 2, "vary": RATE}))
    as_json("bundle", "small", bundle := tmp_path / "small.mixlab.tar.gz")
    report = as_json("reproduce", bundle, "--standalone", home=tmp_path / "other")
    assert (report["status"], report["notes"], len(report["numbers"])) == ("agrees", [], 1)


def test_a_grid_that_was_recorded_on_the_studys_seeds_still_opens(tmp_path):
    """The first release trained every candidate on every seed, and recorded no choice."""
    evals = [{"max_bytes": 200}, {"name": "half", "max_bytes": 100}]
    run(study(tmp_path, vary={"model.width": [16, 32], "train.lr": [1e-5, 0.01]}, evals=evals))
    with transaction() as session:
        for row in session.scalars(select(RunRow)):
            plain, _, rate = row.arm_name.partition(" ")
            row.baseline = f"width=16 {rate}" if plain == "width=32" else None
            row.design = row.design | {"candidate_for": plain, "tuned": ["train.lr"]}
            row.design = row.design | {"varied": ["model.width"]}
            row.steps[2].metric = "tuning/text"
    found = mixlab.results("small")
    assert [(each.arm, each.chosen, len(each.trials)) for each in found.tuning] == [
        (f"width={width}", {"train.lr": 0.01}, 2) for width in (16, 32)
    ]
    assert len(found.runs) == 4
    assert [(e.arm, e.baseline) for e in found.effects] == [
        ("width=32 lr=0.01", "width=16 lr=0.01")
    ]


@pytest.mark.parametrize("halving", [None, {"factor": 2, "rungs": 3}])
def test_more_trials_keep_the_earlier_ones_and_the_cost_is_bounded(halving):
    def search(trials):
        tuner = Tuner(given := Search(vary=RATE, trials=trials, halving=halving))
        turns = finish(tuner, bowl)
        assert [
            sum(t.rung == n for t in turns) for n in range(len(given.divisors))
        ] == given.rung_sizes
        assert tuner.winner == min(tuner.candidates, key=lambda values: bowl(values, 0))
        return tuner, turns

    (_, few), (tuner, many), (odd, _) = search(8), search(12), search(7)
    assert set(few) < set(many)
    assert odd.candidates == tuner.candidates[:7]
    assert tuner.winner["train.lr"] == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize("sampler", ["gp", "tpe", "qmc", "random"])
def test_a_sampler_repeats_no_point_and_ends_when_none_is_left(sampler):
    vary = {
        "train.batch": {"low": 1, "high": 3, "whole": True},
        "train.optimizer": ["adamw", "muon"],
    }
    tuner = Tuner(Search(vary=vary, trials=20, sampler=sampler))
    finish(
        tuner, lambda values, _: math.inf if "muon" in values.values() else -values["train.batch"]
    )
    assert len({repr(values) for values in tuner.candidates}) == len(tuner.candidates) == 6
    assert tuner.winner == {"train.batch": 3, "train.optimizer": "adamw"}


def test_the_store_keeps_proposals_and_last_digits_do_not_change_them(tmp_path, monkeypatch):
    def candidates(loss):
        finish(tuner := Tuner(Search(vary=RATE, trials=6)), loss)
        return tuner.candidates

    first = candidates(lambda values, rung: 2 + bowl(values, rung))
    monkeypatch.setenv("MIXLAB_ARTIFACTS", str(tmp_path / "home" / "artifacts"))
    monkeypatch.setenv("MIXLAB_HOME", str(tmp_path / "other"))
    monkeypatch.delattr("optuna.samplers.GPSampler")  # as if an upgrade had changed it
    assert candidates(lambda values, rung: 2 + bowl(values, rung) + 1e-6) == first


def ranged(**values):
    return {"trials": 4, "vary": {"train.lr": values}}


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"tune": ranged(low=0.1, high=0.1)}, "tune.vary.train.lr: .*`low` that is below a `high`"),
        ({"tune": ranged(low=0.2, high=0.1)}, "`low` that is below a `high`"),
        ({"tune": ranged(low=0, high=0.1, log=True)}, "lr.low: with `log`, it must be above 0"),
        ({"tune": ranged(choices=[])}, "at least one entry"),
        ({"tune": ranged(low=-1, high=1)}, "train.lr: found -1"),
        ({"tune": {"train.lr": []}}, "tune.train.lr: .*at least one entry"),
        ({"tune": RATE}, "a range needs a budget"),
        ({"tune": {"vary": RATE}}, "a range needs a budget"),
        ({"tune": {"vary": RATE, "trials": 0}}, "tune.trials: "),
        ({"tune": {"vary": RATE, "trails": 4}}, "Did you mean 'trials'"),
        ({"tune": {"vary": {"train.lr": [1, 2]}, "seed": 1}}, "a grid tries every point"),
        ({"tune": {"vary": RATE, "trials": 4, "metric": "bpb/txet"}}, "Did you mean 'bpb/text'"),
        ({"tune": {"vary": RATE, "trials": 4}, "seeds": [TUNING_SEED]}, "a seed of the trials"),
        ({"tune": ranged(low=1e-3, high=1), "train": {"final_lr": 2e-3}}, "above `lr`"),
        ({"tune": {"mixture.shares.code": [0, 0.5]}}, "Give `tune` a `metric`"),
        (
            {"tune": {"trials": 4, "vary": {"sources.text.subset": {"low": 0.5, "high": 1}}}},
            "a grid",
        ),
        ({"tune": {"train.lr": [1]}, "arms": [{"name": "a", "set": {"train.lr": 2}}]}, "be null"),
        ({"tune": {"train.lr": [1]}, "arms": [{"name": "a", "tune": None}]}, "changes nothing"),
        ({"arms": [{"name": "a", "tune": ranged(low=2, high=1)}]}, r"arms\[0\].tune.vary.train.lr"),
    ],
)
def test_plan_refuses(tmp_path, design, message):
    with pytest.raises(InputError, match=message):
        mixlab.plan(write_study(tmp_path, **design))


def test_matched_flops_shrink_with_the_rung(tmp_path):
    tune = {"vary": {"train.lr": [0.01, 0.02]}, "halving": 2}
    mixture = {"shares": {"text": 1}, "tokens": 16384}
    path = study(
        tmp_path, vary={"model.width": [32, 16]}, match="flops", tune=tune, mixture=mixture
    )
    runs = mixlab.plan(path).at_most().runs
    costs = [run.last.flops / run.arm.fraction for run in runs]
    assert {run.arm.fraction for run in runs} == {0.5, 1}
    assert costs == pytest.approx([costs[0]] * len(runs), rel=0.03)


def test_planning_imports_optuna_only_for_a_search_and_no_torch(tmp_path):
    grid = study(tmp_path / "grid", tune={"train.lr": [0.01, 0.02]})
    search = study(tmp_path / "search", tune={"trials": 6, "vary": RATE})
    script = (
        "import sys, mixlab\n"
        "for path in sys.argv[1:]:\n"
        "    mixlab.plan(path)\n"
        "    print(sorted({'optuna', 'torch'} & {*sys.modules}))"
    )
    ran = subprocess.run(
        [sys.executable, "-c", script, grid, search], capture_output=True, text=True
    )
    assert (ran.stdout.split(), ran.stderr) == (["[]", "['optuna']"], "")
