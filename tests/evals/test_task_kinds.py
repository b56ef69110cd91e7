"""A plug-in can be a kind of task with its own inputs, requests and measures."""

import json

import pyarrow.parquet as pq
import pytest
import torch

import mixlab
from mixlab import InputError, MixlabError
from mixlab.evals.evaluator import Evaluator
from mixlab.evals.settings import Scoring
from mixlab.evals.tasks import TASKS
from mixlab.plugins import Item, ItemRequest, Task, TaskKind
from tests.commands import as_json, command
from tests.evals.test_scoring import BYTES, MODEL, plainly
from tests.examples import do_steps, recorded, stored, write_study

ROWS = [("Way too long? " * 9, "a", "b"), ("1+1=", "2", "3"), ("The", " law", " café", " x")]
TASK = {"kind": "calibrated", "file": "quiz.txt"}
EVALS = [{"task": TASK, "too_long": "skip"}]


@pytest.fixture
def quiz(tmp_path, monkeypatch):
    """Install the plug-in through an entry point, and write its file."""
    (installed := tmp_path / "calibrated-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: calibrated\nVersion: 1\n")
    point = "[mixlab.tasks]\ncalibrated = tests.plugins.calibrated:Calibrated\n"
    (installed / "entry_points.txt").write_text(point)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(vars(TASKS), "members", type(TASKS).members.func(TASKS))
    (tmp_path / "quiz.txt").write_text("\n".join(map("|".join, ROWS)), encoding="utf-8")
    return tmp_path / "quiz.txt"


def test_a_plug_in_has_its_own_requests_and_metrics_in_a_study_and_in_eval(tmp_path, quiz):
    plan = recorded(write_study(tmp_path, evals=EVALS, primary=["calibrated/pmi"]))
    (run,) = mixlab.results("small").runs
    model, _ = mixlab.load_model(run.id)
    pmis = [
        torch.tensor([plainly(model, asked, c) - plainly(model, "Answer:", c) for c in choices])
        for asked, *choices in ROWS[1:]
    ]
    expected = [float(pmi[0]) for pmi in pmis]
    assert run.metrics["calibrated/pmi"] == pytest.approx(sum(expected) / 2, abs=1e-4)
    assert run.metrics["calibrated/accuracy_pmi"] == sum(pmi.argmax() == 0 for pmi in pmis) / 2
    assert run.metrics["calibrated/chance"] == pytest.approx((1 / 2 + 1 / 3) / 2)
    with stored(plan, plan.runs[0].evals["calibrated/*"]).open_file() as path:
        too_long, *rows = pq.read_table(path).to_pylist()
    assert (too_long["too_long"], too_long["pmi"]) == (True, None)
    assert [row["pmi"] for row in rows] == pytest.approx(expected, abs=1e-4)

    ask = ("eval", run.id, json.dumps(TASK), "--too-long", "skip")
    found = as_json(*ask, "--output", "items.jsonl", cwd=tmp_path)["tasks"]["calibrated"]["metrics"]
    for name in ("pmi", "accuracy_pmi", "accuracy", "likelihood", "scored", "too_long"):
        assert found[name] == pytest.approx(run.metrics[f"calibrated/{name}"])
    last = (tmp_path / "items.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["pmi"] == pytest.approx(expected[-1], abs=1e-4)
    assert f"{found['pmi']:.2f}"[:-1] in command(*ask, cwd=tmp_path)[0].partition("pmi")[2]


def test_a_plug_ins_files_and_settings_are_in_its_keys(tmp_path, quiz):
    def run_id(**changes):
        study = write_study(tmp_path, evals=[{"task": TASK | changes}])
        return mixlab.plan(study).runs[0].id

    ids = {run_id(), run_id(), run_id(neutral="A:")}
    plan = mixlab.plan(write_study(tmp_path, evals=EVALS))
    quiz.write_text("2+2=|4|5")
    assert len({*ids, run_id()}) == 3
    with pytest.raises(InputError, match="its files changed after the study was planned"):
        do_steps(plan)


def test_a_plug_ins_requests_are_checked_before_training(tmp_path, quiz):
    quiz.write_text("2+2=|4|5")
    plan = mixlab.plan(write_study(tmp_path, evals=[{"task": TASK | {"neutral": "?" * 99}}]))
    with pytest.raises(InputError, match="0 of its 1 items fit"):
        do_steps(plan)
    assert plan.runs[0].train in plan.pending


def evaluate(asked, measures, **scoring):
    class Custom(TaskKind):
        def requests(self, task, item, encode):
            return asked

        def score(self, task, item, responses):
            return measures(responses)

    tasks = {"": Task(judge="choice", items=[Item(answers=["a"])])}
    return Evaluator(MODEL, BYTES, Scoring(**scoring)).evaluate(tasks, Custom(kind="custom"))


def test_each_request_of_an_item_is_sampled_with_its_own_seed():
    def distinct(responses):
        return {"distinct": len({response.sequence.text for response in responses})}

    asked = [ItemRequest("Once", generate=True)] * 3
    for temperature, count in ((0, 1), (5, 3)):
        assert evaluate(asked, distinct, temperature=temperature).metrics[""]["distinct"] == count


@pytest.mark.parametrize(
    ("asked", "name", "message"),
    [
        ([], "fine", "made no request"),
        *(([ItemRequest("q", "a")], name, "cannot be called") for name in ("id", "scored", "a/b")),
    ],
)
def test_a_kind_that_breaks_the_contract_is_told_so(asked, name, message):
    with pytest.raises(MixlabError, match=message):
        evaluate(asked, lambda responses: {name: 1})
