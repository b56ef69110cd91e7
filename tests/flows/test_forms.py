"""What the Prefect forms plan, and how they word what they refuse."""

import json
import re

import pytest

import mixlab
from mixlab.errors import InputError
from mixlab.flows.forms import plan_form
from mixlab.flows.original_run import find_original
from mixlab.lineage import queue
from mixlab.lineage.recorder import StudyRecorder
from mixlab.tracking.mlflow_logger import MlflowLogger
from tests.examples import do_steps, write_study
from tests.views import Tracked


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    write_study(tmp_path / "data")
    monkeypatch.setenv("MIXLAB_DATA_ROOTS", str(tmp_path / "data"))
    return tmp_path / "data"


SMALL = {"text": "text.jsonl", "code": "code.jsonl", "tokens": "4k"}


@pytest.mark.parametrize(
    ("form", "values", "start"),
    [
        ("sweep", {"text": "missing.jsonl"}, "text: "),
        ("sweep", {"code": "/"}, "code: "),
        ("sweep", {"tokens": "lots"}, "tokens: "),
        ("sweep", {"tokens": "1B"}, "tokens: "),
        ("sweep", {"scored_bytes": "few"}, "scored_bytes: "),
        ("sweep", {"code_shares": [0.5, 0.5]}, "code_shares: "),
        ("sweep", {"code_shares": [0, 2]}, "code_shares[1]: "),
        ("sweep", {"attention": ["gist", "gist"]}, "attention: "),
        ("sweep", {"name": " "}, "name: "),
        ("sweep", {"size": "vast"}, "size: "),
        ("sweep", {"seeds": 10**6}, "seeds: "),
        ("sweep", {"rate_trials": 4, "learning_rate": 0.1}, "learning_rate: "),
        ("sweep", {"rate_trials": 4, "lowest_rate": 0.5}, "lowest_rate: "),
        ("sweep", {"rate_trials": 10**6}, "rate_trials: "),
        ("sweep", {"colour": "red"}, "colour: the form has no such field"),
        ("run-study", {"study": "missing.yaml"}, "study: "),
        ("run-study", {"study": "study.json", "scale": "vast"}, "scale: there is no scale 'vast'"),
        ("evaluate-run", {"run_id": "abcd"}, "run_id: No run has the id"),
        ("evaluate-run", {}, "run_id: this is required"),
    ],
)
def test_a_refusal_names_the_forms_field_and_no_line_of_a_file(form, values, start):
    with pytest.raises(InputError) as refusal:
        plan_form(form, (SMALL if form == "sweep" else {}) | values)
    message = str(refusal.value)
    assert message.startswith(start), message
    assert not re.search(r"line \d|vary|mixture\.tokens|sources\.", message), message


def test_the_sweep_searches_each_arms_rate():
    values = {"rate_trials": 4, "lowest_rate": 0.01, "attention": ["full"]}
    plan = plan_form("sweep", SMALL | values)
    assert {run.arm.candidate_for for run in plan.runs} == {"code=0", "code=0.5"}
    rates = {run.arm.settings.train.lr for run in plan.runs}
    assert (len(rates) > 1, min(rates) >= 0.01, max(rates) <= 0.1) == (True, True, True)


def test_a_study_that_was_pasted_keeps_its_lines(data):
    study = json.loads((data / "study.json").read_text()) | {"seeds": "many"}
    with pytest.raises(InputError, match=r"^study: line \d+: seeds: "):
        plan_form("run-study", {"study": json.dumps(study, indent=1)})


def test_run_study_takes_the_id_of_a_study_as_retry_sends_it():
    study_id = queue.submit(plan_form("run-study", {"study": "study.json"}))
    assert queue.submit(plan_form("run-study", {"study": study_id})) == study_id


def test_evaluate_run_takes_either_id_and_names_and_links_the_original(data, monkeypatch, services):
    for name in ("MLFLOW_TRACKING_URI", "MIXLAB_MLFLOW_UI_URL"):
        monkeypatch.setenv(name, services[name])
    write_study(data, name="original", vary={"mixture.shares.code": [0.25]})
    do_steps(plan := plan_form("run-study", {"study": "study.json"}))
    (record := StudyRecorder(plan)).update_runs(None, {}, "failed")
    record.close("finished", None)
    MlflowLogger(plan, record.id, 1).close(results := mixlab.results("original"))
    tracked, (run,) = Tracked(services["MLFLOW_TRACKING_URI"]), results.runs
    shown = tracked("original", "run")[run.name].info.run_id

    evals = [{"max_bytes": 64}]
    plans = [
        plan_form("evaluate-run", {"run_id": each, "evals": evals}) for each in (run.id, shown)
    ]
    assert [plan.runs[0].name for plan in plans] == ["code=0.25 seed=0"] * 2
    assert plans[0].runs[0].id == plans[1].runs[0].id != run.id
    original = find_original(StudyRecorder(plans[0]))
    assert original.title == f"code=0.25 seed=0 in original, revision 1 (run {run.id})"
    assert original.url.startswith(services["MIXLAB_MLFLOW_UI_URL"])
    assert original.url.endswith(f"/runs/{shown}")

    arm = tracked("original", "arm")["code=0.25"].info.run_id
    for values, why in (
        ({"run_id": arm}, "^run_id: .* one of its seeds"),
        ({"run_id": "0" * 32}, "^run_id: MLflow has no run"),
        ({"run_id": run.id, "evals": [{"max_bytes": "few"}]}, r"^evals\[0\].max_bytes: "),
    ):
        with pytest.raises(InputError, match=why):
            plan_form("evaluate-run", values)
