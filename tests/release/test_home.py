"""A home that the first release made opens whole, and its work stays cached."""

import json
from unittest.mock import patch

import pytest
import torch

import mixlab
from mixlab.lineage.db.database import transaction
from mixlab.lineage.provenance import find_run
from mixlab.lineage.trained_runs import reproducible_settings
from mixlab.model import weights
from mixlab.planning.device import TargetDevice
from mixlab.planning.outcome import run_outcome
from mixlab.planning.plan import plan_on_device
from mixlab.storage.artifacts import MANIFEST, Artifact, ArtifactStore
from tests.commands import as_json
from tests.examples import do_steps, scores_of

GPU = TargetDevice("cuda", True, "")


def assert_holds(found, pinned):
    """Fields may be added."""
    if isinstance(pinned, dict):
        for name, value in pinned.items():
            assert_holds(found[name], value)
    elif isinstance(pinned, list):
        for pair in zip(found, pinned, strict=True):
            assert_holds(*pair)
    else:
        assert found == (pytest.approx(pinned) if isinstance(pinned, float) else pinned)


def assert_only_leaks_are_searched_for(plan):
    """The release made no such search. Where it finds nothing, the stored scores are taken."""
    assert {node.step.kind for node in plan.pending} <= {"text_leaks", "bpb"}
    with patch.object(weights, "load_decoder", side_effect=AssertionError):
        do_steps(plan)
    assert plan.pending == []


def test_its_work_stays_cached_under_the_same_ids(lab, pins):
    assert_only_leaks_are_searched_for(plan := mixlab.plan(lab / "study.json"))
    for run, pinned in zip(plan.runs, pins["home"]["results"]["runs"], strict=True):
        assert run_outcome(run, plan, {}, "failed").metrics == pinned["metrics"]
    assert [run.id for run in plan.runs] == [run["id"] for run in pins["home"]["results"]["runs"]]


def test_its_results_lineage_batches_and_models_open(lab, pins):
    pinned = pins["home"]
    assert_holds(as_json("results", "small"), pinned["results"])
    run = pinned["batch"]["run"]
    assert_holds(as_json("batch", run, 3), pinned["batch"])
    kinds = {step["kind"] for step in as_json("lineage", run)["steps"]}
    assert kinds >= {"documents", "tokenizer", "tokenize", "pack", "train", "bpb", "score"}
    for name in (run, lab / "exported"):
        logits = mixlab.load_model(name)[0].logits(torch.arange(8)[None])[0, -1, :8]
        assert logits.tolist() == pytest.approx(pinned["logits"], abs=1e-5)


def test_its_stopped_run_resumes_to_the_same_scores(lab, pins):
    pinned = pins["home"]["stopped"]
    do_steps(plan := mixlab.plan(lab / "stopped.json"))
    assert plan.latest_training(plan.runs[0]).facts["resumed_from"] == pinned["resumed_from"] > 0
    assert scores_of(plan) == [pytest.approx(pinned["scores"], abs=1e-5)]


def test_its_runs_settings_name_the_same_models_on_a_gpu(lab, pins):
    for pinned in pins["home"]["results"]["runs"]:
        with transaction(write=False) as session:
            settings = reproducible_settings(session, find_run(session, pinned["id"]))
        (lab / "again.json").write_text(json.dumps(settings))
        plan = plan_on_device(mixlab.load(lab / "again.json"), GPU)
        assert plan.runs[0].id == pinned["id"]
        assert_only_leaks_are_searched_for(plan)


def test_what_it_trained_in_bf16_under_auto_never_answers_for_fp32(lab):
    do_steps(lab / "study.json")
    node = mixlab.plan(lab / "study.json").runs[0].phases["main"].node
    manifest = lab / "home" / "artifacts" / "train" / node.key / MANIFEST
    made = ArtifactStore().find("train", node.key)
    made = Artifact(**dict(made) | {"facts": made.facts | {"precision": "bf16"}})
    changed = {"facts": made.facts, "digest": made.content_digest()}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changed))

    plan = mixlab.plan(lab / "study.json")
    assert [plan.complete(run) for run in plan.runs] == [False, True, True, True]
    do_steps(plan)
    assert plan.artifacts[plan.runs[0].phases["main"].node.key].facts["precision"] == "fp32"
    assert mixlab.plan(lab / "study.json").pending == []
    assert ArtifactStore().find("train", node.key).facts["precision"] == "bf16"
