"""Whole studies on a named cluster that loses a node, is too small, or is away."""

import json
from pathlib import Path

import pytest

from mixlab.storage import artifact_storage
from mixlab.storage.folder import FolderStorage
from tests.cluster.nodes import Cluster
from tests.commands import as_json, checkpoints_in, listening, start, wait_until
from tests.examples import SHARED_TASKS, scores_of, undisturbed, write_study
from tests.views import flow_runs

pytestmark = pytest.mark.long

CORPORA = SHARED_TASKS.with_name("corpora")
STEPS = 300


def on(cluster, services):
    """Names the cluster, and the shared Prefect and MLflow."""
    shared = {name: services[name] for name in services if name.startswith(("PREFECT", "MLFLOW"))}
    return shared | cluster.settings


def read_until(process, words):
    """Returns standard error up to the line that holds the words."""
    printed = ""
    while words not in printed:
        printed += (line := process.stderr.readline())
        assert line, printed
    return printed


@pytest.mark.skipif(not CORPORA.is_dir(), reason=f"The real text in {CORPORA} is not here.")
def test_a_gist_study_outlasts_a_killed_node_and_scores_as_on_one_worker(tmp_path, team, services):
    study = write_study(
        tmp_path,
        name="killed node",
        sources={
            "wikipedia": str(CORPORA / "wikipedia_sample.jsonl.gz"),
            "wikitext": str(CORPORA / "wikitext2_valid_test.jsonl.gz"),
        },
        tokenizer={"kind": "bpe", "vocab_size": 512},
        mixture={"shares": {"wikipedia": 0.5, "wikitext": "rest"}, "tokens": STEPS * 8 * 128},
        model={"layers": 2, "width": 64, "heads": 4, "context": 128}
        | {"attention": {"kind": "gist", "ratio": 4, "window": 16, "sinks": 2}},
        train={"batch": 8, "lr": 0.002},
        compute={"workers": 2, "sharding": "fsdp", "checkpoint_every": 20},
    )
    with Cluster(tmp_path) as cluster:
        for name, cpus in {"head": 0, "first": 1, "second": 1}.items():
            cluster.start(name, cpus, managed=True)
        process = start("run", study, "--json", services=on(cluster, services))
        cluster.callback(process.kill)
        wait_until(lambda: len(checkpoints_in(artifact_storage())) > 1, process)
        assert listening(cluster.processes()) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        cluster.kill("second")
        errors = read_until(process, "waiting for 2 cores; the cluster has 1")
        cluster.start("second", 1, managed=True)
        errors += process.stderr.read()
        results = json.loads(process.communicate()[0])

    assert results["status"] == "finished", errors
    (run,) = results["runs"]
    assert 40 <= run["resumed_from"] < STEPS
    (expected,) = scores_of(undisturbed(study, tmp_path / "one worker"))
    print(f"Resumed from step {run['resumed_from']}: {run['metrics']} against {expected}")
    assert run["metrics"] == pytest.approx(expected, abs=1e-4)
    assert max(expected.values()) < 3.5  # the model has learnt something to compare

    (trained,) = (s for s in as_json("lineage", run["id"])["steps"] if s["kind"] == "train")
    assert [attempt["status"] for attempt in trained["attempts"]] == ["failed", "finished"]
    assert trained["attempts"][-1]["hardware"]["workers"] == 2
    assert trained["artifact"]["folder"].startswith("s3://")
    assert [each["state_type"] for each in flow_runs(services, "killed node")] == ["COMPLETED"]
    for name in ("first", "second"):
        assert FolderStorage(cluster.home(name)).list_files("cache")


def test_a_study_says_what_it_waits_for_and_gives_up_once(tmp_path, services):
    compute = {"device": "cuda", "workers": 4, "wait": 15}
    study = write_study(tmp_path, name="too small", seeds=3, compute=compute)
    with Cluster(tmp_path) as cluster:
        cluster.start("head", cpus=2, gpus=2)
        process = start("run", study, "--json", services=on(cluster, services))
        cluster.callback(process.kill)
        errors = read_until(process, waiting := "waiting for 4 GPUs; the cluster has 2")
        watched = wait_until(lambda: as_json("results", "too small")["error"], process)
        errors += process.stderr.read()
        results = json.loads(process.communicate()[0])

    assert f"is {waiting}" in watched
    assert errors.count(f"is {waiting}") == 1
    assert (process.returncode, results["status"]) == (1, "failed")
    assert f"gave up after 15 seconds of {waiting}" in results["error"]
    assert "compute.wait" in Path(results["report"]).read_text()
    assert [run["status"] for run in results["runs"]] == ["failed"] * 3
