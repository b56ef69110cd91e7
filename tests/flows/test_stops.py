"""Studies that are paused, or lose their Ray, a source or a store, and what is said of them."""

import json
import signal
import time

import pytest

import mixlab
from mixlab.errors import InputError, UnavailableError
from mixlab.flows.execution import PAUSED
from mixlab.flows.launch import run_plan
from mixlab.lineage import queue
from mixlab.storage import artifact_storage
from tests.api.test_serve import training_workers
from tests.commands import as_json, checkpoints_in, driver_of, start, wait_until
from tests.examples import do_steps, scores_of, undisturbed, write_study
from tests.flows.buttons import press
from tests.views import flow_runs, of_flow_run

LONG = {
    "mixture": {"shares": {"code": 0.5, "text": "rest"}, "tokens": 1000 * 256, "max_epochs": 100},
    "compute": {"checkpoint_every": 20},
}
ENDLESS = LONG | {"mixture": {"shares": {"code": 1}, "tokens": "100M", "max_epochs": 1e6}}


def attempts_of_training(run_id):
    (step,) = (step for step in as_json("lineage", run_id)["steps"] if step["kind"] == "train")
    return step["attempts"]


def run_and_pause(study, name, services):
    process = start("run", study, "--json", services=services)
    wait_until(lambda: checkpoints_in(artifact_storage()), process)
    (flow_run,) = flow_runs(services, name)
    press(services, flow_run["id"], "Pause")
    wait_until(lambda: time.sleep(0.2) or mixlab.results(name).error == PAUSED, process)
    return process, flow_run


def test_a_source_that_is_gone_when_it_is_read_is_named_in_plain_words(tmp_path):
    plan = mixlab.plan(write_study(tmp_path))
    (tmp_path / "code.jsonl").unlink()
    with pytest.raises(InputError, match=r"code\.jsonl was removed or moved after the study was"):
        do_steps(plan)


@pytest.mark.long
def test_a_source_that_is_gone_gets_one_attempt(tmp_path, services, monkeypatch):
    for name, value in services.items():
        if name != "MIXLAB_HOME":
            monkeypatch.setenv(name, value)
    plan = mixlab.plan(write_study(tmp_path, name="gone"))
    (tmp_path / "code.jsonl").unlink()
    with pytest.raises(InputError, match=r"^read code: .*code\.jsonl was removed"):
        run_plan(plan)
    (read,) = (node for node in plan.nodes if node.label == "read code")
    assert len(as_json("lineage", read.key)["steps"][0]["attempts"]) == 1


@pytest.mark.long
def test_pause_stops_a_command_at_its_checkpoint_and_resume_goes_on(tmp_path, services):
    study = write_study(tmp_path, name="paused", **LONG)
    process, flow_run = run_and_pause(study, "paused", services)
    assert [each["state_name"] for each in flow_runs(services, "paused")] == ["Suspended"]
    tasks = of_flow_run(services, "task_runs", flow_run)
    assert {task["state_type"] for task in tasks} == {"COMPLETED", "CANCELLED"}
    wait_until(lambda: not training_workers(), seconds=60)

    press(services, flow_run["id"], "Resume")
    output, errors = process.communicate()
    assert (process.returncode, PAUSED in errors) == (0, True), errors
    (run,) = json.loads(output)["runs"]
    assert run["resumed_from"] >= 20
    assert [run["metrics"]] == scores_of(undisturbed(study, tmp_path / "other"))
    assert [each["state_type"] for each in flow_runs(services, "paused")] == ["COMPLETED"]
    assert [each["status"] for each in attempts_of_training(run["id"])] == ["cancelled", "finished"]


@pytest.mark.long
def test_cancel_ends_a_command_that_is_paused(tmp_path, services):
    study = write_study(tmp_path, name="paused for good", **ENDLESS)
    process, flow_run = run_and_pause(study, "paused for good", services)
    press(services, flow_run["id"], "Cancel")
    assert json.loads(process.communicate()[0])["status"] == "cancelled"
    assert [each["state_type"] for each in flow_runs(services, "paused for good")] == ["CANCELLED"]


@pytest.mark.long
@pytest.mark.parametrize("victim", ["raylet", "gcs_server"])
def test_its_own_ray_is_started_again(tmp_path, victim):
    process = start("run", write_study(tmp_path, **LONG), "--json")
    wait_until(lambda: checkpoints_in(artifact_storage()), process)
    next(child for child in driver_of(process).children() if child.name() == victim).kill()
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert "Ray stopped, and is started again." in errors
    (run,) = json.loads(output)["runs"]
    assert run["resumed_from"] >= 20
    assert [each["error"] for each in attempts_of_training(run["id"])] == ["Ray stopped.", None]


@pytest.mark.long
@pytest.mark.parametrize(
    ("program", "stop", "named"),
    [("weed", signal.SIGKILL, "s3://"), ("postgres", signal.SIGQUIT, "postgres")],
)
def test_an_outage_past_the_limit_is_named(tmp_path, stack, team, program, stop, named):
    study = write_study(tmp_path, **LONG)  # a training needs lineage only when it ends
    process = start("run", study, services={"MIXLAB_PATIENCE_SECONDS": "10"})
    wait_until(lambda: checkpoints_in(artifact_storage()), process)
    stack.stop(program, stop)
    try:
        errors = process.communicate()[1]
    finally:
        stack.up()
    assert (process.returncode, named in errors.lower(), "Traceback" in errors) == (1, True, False)
    assert ("go on without it" in errors) == (program == "postgres"), errors
    results = wait_until(lambda: (found := mixlab.results("small")).status != "running" and found)
    assert (results.status, named in results.error.lower()) == ("failed", True), results.error


def test_a_queued_study_whose_store_is_away_stays_queued_with_the_cause(tmp_path, monkeypatch):
    queue.submit(plan := mixlab.plan(write_study(tmp_path)))

    def away(*_, **__):
        raise UnavailableError("S3 does not answer.")

    monkeypatch.setattr("mixlab.flows.launch.find_artifacts", away)
    with pytest.raises(UnavailableError):
        run_plan(plan, job=queue.jobs()[0])
    results = mixlab.results("small")
    assert (results.status, results.error, len(queue.jobs())) == (
        "queued",
        "S3 does not answer.",
        1,
    )
