"""Studies that are killed, fail, diverge or turn out to be wrong, on the real services."""

import json
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import mixlab
from mixlab.storage import artifact_storage
from tests.commands import (
    alive,
    as_json,
    checkpoints_in,
    command,
    driver_of,
    kill_all,
    listening,
    start,
    wait_until,
)
from tests.examples import TWO_PERCENT, scores_of, undisturbed, write_study
from tests.views import flow_runs

LONG = {
    "mixture": {"shares": {"code": 0.5, "text": "rest"}, "tokens": 600 * 256},
    "compute": {"checkpoint_every": 20},
}


def test_after_kill_9_the_same_command_ends_bit_identical(tmp_path, services, tracked):
    study = write_study(tmp_path, name="killed", **LONG)
    process = start("run", study, services=services)
    wait_until(lambda: len(checkpoints_in(artifact_storage())) > 1, process)
    kill_all(process)
    assert as_json("results", "killed")["status"] == "failed"

    output, errors = command("run", study, "--json", services=services)
    (run,) = json.loads(output)["runs"]
    assert 40 <= run["resumed_from"] < 600
    assert f"Resumed from step {run['resumed_from']}" in errors
    plans = mixlab.plan(study), undisturbed(study, tmp_path / "other")
    name = "checkpoints/step-000600/model.safetensors"
    assert len({plan.artifacts[plan.runs[0].train.key].files[name] for plan in plans}) == 1
    assert [run["metrics"]] == scores_of(plans[1])
    assert [each["state_type"] for each in flow_runs(services, "killed")] == [
        "CRASHED",
        "COMPLETED",
    ]
    (child,) = tracked("killed", "run").values()
    assert child.info.status == "FINISHED"
    assert sorted(p.step for p in tracked.history(child, "loss")) == list(range(256, 153_601, 256))
    attempts = as_json("lineage", run["id"])["steps"][2]["attempts"]
    assert [attempt["status"] for attempt in attempts] == ["failed", "finished"]


@pytest.mark.long
def test_when_only_the_flow_is_killed_mlflow_and_prefect_are_put_right(tmp_path, services, tracked):
    process = start(
        "run", write_study(tmp_path, name="no flow", **LONG), "--json", services=services
    )
    wait_until(
        lambda: len(checkpoints_in(artifact_storage())) > 1 and tracked("no flow", "run"), process
    )
    driver_of(process).kill()
    results = json.loads(process.communicate()[0])
    assert (process.returncode, results["status"]) == (1, "failed")
    assert "died with status 137" in results["error"]
    assert {
        run.info.status for kind in ("arm", "run") for run in tracked("no flow", kind).values()
    } == {"FAILED"}
    assert [each["state_type"] for each in flow_runs(services, "no flow")] == ["CRASHED"]


@pytest.mark.parametrize(
    ("stop", "workers"),
    [
        (signal.SIGINT, 2),
        pytest.param(signal.SIGINT, 1, marks=pytest.mark.long),
        pytest.param(signal.SIGTERM, 1, marks=pytest.mark.long),
        pytest.param(signal.SIGKILL, 1, marks=pytest.mark.long),
    ],
)
def test_its_own_services_stay_on_loopback_and_end_with_it(tmp_path, home, stop, workers):
    mixture = {"shares": {"code": 1}, "tokens": "100M", "max_epochs": 1e6}
    compute = {"checkpoint_every": 5, "workers": workers}
    process = start("run", write_study(tmp_path, mixture=mixture, compute=compute), "--json")
    wait_until(lambda: checkpoints_in(artifact_storage()), process)
    started = psutil.Process(process.pid).children(recursive=True)
    assert {"raylet", "gcs_server"} <= {child.name() for child in started}
    addresses = listening(started)
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    scratch = Path(started[0].cmdline()[4])
    assert (scratch / "home" / "ray_bootstrap_config.yaml").exists()

    process.send_signal(stop)
    output, errors = process.communicate()
    if stop == signal.SIGKILL:
        wait_until(lambda: not alive(started), seconds=60)
    else:
        assert process.returncode == 1, errors
        results = json.loads(output)
        assert (results["status"], results["runs"][0]["status"]) == ("cancelled", "cancelled")
    assert (alive(started), scratch.exists()) == ([], False)
    client = MlflowClient(f"sqlite:///{home}/mlflow/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("small").experiment_id])
    assert {run.info.status for run in runs if "seed" in run.data.params} == {"KILLED"}


def test_two_ray_train_workers_agree_with_one(tmp_path, services):
    """Fault 11 too: each source has one held-out document, which is counted once."""
    sentences = (f"a sentence, {n:04} {n % 7} é. " for n in range(500))
    (tmp_path / "one.txt").write_text("".join(sentences))
    sources = {"text": {"path": "one.txt", "held_out": 0.02}, "code": "code.jsonl"}
    study = write_study(tmp_path, name="two", sources=sources, compute={"workers": 2})
    (run,) = as_json("run", study, services=services)["runs"]
    assert run["metrics"] == pytest.approx(
        scores_of(undisturbed(study, tmp_path / "o"))[0], abs=1e-4
    )
    _, text, trained, *_ = as_json("lineage", run["id"])["steps"]
    assert text["artifact"]["facts"] == {
        "documents": 1,
        "bytes": 230,
        "tokens": 230,
        "stderr": None,
    }
    assert trained["attempts"][0]["hardware"]["workers"] == 2


@pytest.mark.long
@pytest.mark.parametrize("workers", [2, 1])
def test_a_killed_workers_run_finishes_by_itself(tmp_path, home, services, workers):
    changes = {
        "mixture": LONG["mixture"] | {"tokens": 300 * 256},
        "compute": {"checkpoint_every": 20, "workers": workers, "sharding": "fsdp"},
    }
    study = write_study(tmp_path, name=f"lost one of {workers}", **changes)
    process = start("run", study, "--json", services=services)
    wait_until(lambda: checkpoints_in(artifact_storage()), process)

    def is_training(worker):
        with suppress(psutil.NoSuchProcess):  # The cluster's other processes come and go.
            maps = worker.memory_maps() if "ray::" in worker.name() else ()
            return any(f"{home}/artifacts/tokenize" in mapped.path for mapped in maps)

    *_, victim = filter(is_training, psutil.Process().children(recursive=True))
    victim.kill()
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    (run,) = json.loads(output)["runs"]
    assert 20 <= run["resumed_from"] < 300
    expected = scores_of(undisturbed(study, tmp_path / "other"))[0]
    assert run["metrics"] == pytest.approx(expected, abs=0.005)
    trained = as_json("lineage", run["id"])["steps"][2]
    assert [attempt["status"] for attempt in trained["attempts"]] == ["failed", "finished"]
    facts = trained["artifact"]["facts"]
    assert (facts["fsdp"], facts["kernel"]["name"]) == (workers > 1, "tiled")


def test_faults_19_and_23_failure_and_divergence_are_named_and_stop_nothing_else(
    tmp_path, home, services, tracked
):
    study = write_study(tmp_path, name="mixed", vary={"train.lr": [0.01, 1e30, 0.02]})
    last = mixlab.plan(study).runs[2].evals["bpb/code"]
    obstacle = home / "artifacts" / "bpb" / last.key
    obstacle.parent.mkdir(parents=True)
    obstacle.touch()  # a file where the evaluation needs a folder

    output, errors = command("run", study, "--json", services=services, status=1)
    results = json.loads(output)
    assert results["status"] == "failed"
    assert [run["status"] for run in results["runs"]] == ["finished", "diverged", "failed"]
    assert "lr=0.02 seed=0 failed: score bpb/code" in errors
    assert "lr=1e+30 seed=0 diverged" in Path(results["report"]).read_text()
    pairs = {(e["metric"], e["arm"]): (e["pairs"], e["dropped"]) for e in results["effects"]}
    assert pairs["bpb/text", "lr=0.02"] == (1, 0)
    assert pairs["bpb/code", "lr=0.02"] == pairs["bpb/text", "lr=1e+30"] == (0, 1)
    statuses = {
        name: run.data.tags["mixlab.status"] for name, run in tracked("mixed", "run").items()
    }
    assert statuses == {run["name"]: run["status"] for run in results["runs"]}

    obstacle.unlink()
    results = as_json("run", study, services=services)
    assert [run["cached"] for run in results["runs"]] == [True, True, False]
    assert results["status"] == "finished"
    assert tracked("mixed", "run")["lr=0.02 seed=0"].info.status == "FINISHED"


def test_too_many_epochs_are_refused_by_the_exact_count_before_training(tmp_path, home, services):
    mixture = {"shares": {"text": 1}, "tokens": "20k", "max_epochs": 1}
    study = write_study(
        tmp_path, name="epochs", sources=TWO_PERCENT, tokenizer="bpe", mixture=mixture
    )
    assert "may need more epochs" in as_json("plan", study)["notes"][0]
    errors = command("run", study, services=services, status=2)[1]
    assert "needs 20.2k tokens, but 6" in errors
    assert not (home / "artifacts" / "train").exists()


@pytest.mark.long
def test_mlflow_is_filled_in_afterwards(tmp_path, services, tracked):
    study = write_study(tmp_path, name="late")
    (tmp_path / "broken.db").write_text("not a database, " * 100)
    away = services | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/broken.db"}
    assert "MLflow could not be brought up to date" in command("run", study, services=away)[1]
    assert "Starting" not in command("run", study, services=services)[1]
    (child,) = tracked("late", "run").values()
    assert len(tracked.history(child, "loss")) == 16
