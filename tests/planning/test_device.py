"""The device is settled before planning, and keys say what ran."""

from typing import Annotated

import pytest

import mixlab
from mixlab.cluster.hardware import Hardware
from mixlab.errors import InputError, UnavailableError
from mixlab.lineage import queue
from mixlab.lineage.queue import plan_job, plan_revision
from mixlab.lineage.recorder import StudyRecorder
from mixlab.planning import planner
from mixlab.planning.device import TargetDevice
from mixlab.planning.plan import plan_on_device
from mixlab.settings import FirstFormat, Settings
from mixlab.steps.step import key_fields
from mixlab.study.loading import load_submitted, shipped_studies
from mixlab.study.schema import RunSettings
from tests.commands import as_json, command
from tests.examples import do_steps, scores_of, write_study

CPU, GPU, OLD_GPU = (
    TargetDevice("cpu", False, ""),
    TargetDevice("cuda", True, ""),
    TargetDevice("cuda", False, ""),
)
LARGE = {"model": {"size": "1b", "context": 64}}
ENDLESS = {"mixture": {"shares": {"text": 1}, "tokens": "100B", "max_epochs": 1e9}}


def optimizer_of(annotation, default):
    class Optimizer(Settings):
        beta: annotation = default

    class Training(Settings):
        optimizer: Optimizer = Optimizer()

    return Training


def test_a_mended_default_gets_a_new_key_and_old_work_keeps_its_own():
    old, mended = optimizer_of(float, 0.9), optimizer_of(Annotated[float, FirstFormat(0.9)], 0.5)
    assert key_fields(mended(optimizer={"beta": 0.9})) == key_fields(old()) == {}
    assert key_fields(mended()) == key_fields(old(optimizer={"beta": 0.5})) != {}
    for stored in ({}, {"optimizer": {}}, old().model_dump()):
        assert mended.from_stored(stored).optimizer.beta == 0.9
    assert mended.model_validate({"optimizer": {}}).optimizer.beta == 0.5


@pytest.mark.parametrize("name", shipped_studies())
def test_stored_settings_are_read_back_as_they_were(name):
    for arm in mixlab.load(name).arms:
        assert RunSettings.from_stored(arm.settings.model_dump(mode="json")) == arm.settings


def keys(folder, device, **changes):
    (run,) = plan_on_device(mixlab.load(write_study(folder, **changes)), device).runs
    return run.train.key, run.evals["bpb/text"].key


def test_keys_hold_the_precision_as_it_resolved(tmp_path):
    fp32 = {"train": {"precision": "fp32"}, "evals": [{"precision": "fp32"}]}
    bf16 = {"train": {"precision": "bf16", "residual": "bf16"}, "evals": [{"precision": "bf16"}]}
    on_cpu, on_gpu = (keys(tmp_path, device, train={}) for device in (CPU, GPU))
    assert on_cpu == keys(tmp_path, GPU, **fp32) == keys(tmp_path, OLD_GPU, train={})
    assert on_gpu == keys(tmp_path, CPU, **bf16)
    products_alone = keys(tmp_path, CPU, train={"precision": "bf16"})
    assert len({on_cpu[0], on_gpu[0], products_alone[0]}) == 3
    trained, scored = keys(tmp_path, GPU, train={"precision": "fp32"})
    assert (trained == on_cpu[0], scored == on_cpu[1]) == (True, False)


def test_a_study_that_varies_precision_plans_on_any_device(tmp_path):
    study = mixlab.load(write_study(tmp_path, vary={"train.precision": ["auto", "fp32"]}))
    ids = [{run.id for run in plan_on_device(study, device).runs} for device in (CPU, GPU)]
    assert [len(each) for each in ids] == [1, 2]
    idle = [{"name": "a"}, {"name": "b", "set": {"train.precision": "auto"}}]
    with pytest.raises(InputError, match="changes nothing"):
        mixlab.plan(write_study(tmp_path, arms=idle))


def test_bf16_scores_follow_fp32s_on_the_same_text(tmp_path):
    plan = mixlab.plan(write_study(tmp_path, vary={"evals.bpb.precision": ["fp32", "bf16"]}))
    assert sum(label.startswith("train") for label in do_steps(plan)) == 1
    exact, rough = scores_of(plan)
    assert exact != rough == pytest.approx(exact, abs=0.02)
    assert plan.runs[0].basis("bpb/text") == plan.runs[1].basis("bpb/text")


@pytest.fixture
def cluster(monkeypatch):
    """Sets what a named cluster answers. tests/cluster asks a real one."""
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")

    def answer(*, gpu):
        hardware = Hardware(external=True, gpu=gpu, bf16=gpu)
        monkeypatch.setattr(planner, "find_hardware", lambda local: hardware)

    return answer


def test_a_large_model_waits_for_a_gpu_on_a_named_cluster(tmp_path, cluster):
    cluster(gpu=False)
    small, large = (mixlab.plan(write_study(tmp_path, **changes)) for changes in ({}, LARGE))
    assert (small.study.compute.device, large.study.compute.device) == ("cpu", "cuda")
    assert large.runs[0].train.step.recipe.precision == "bf16"
    assert "waits for a GPU" in command("plan", tmp_path / "study.json")[0]
    written = as_json("plan", write_study(tmp_path, **LARGE, compute={"device": "cpu"}))["device"]
    assert (written["kind"], written["precision"]) == ("cpu", "fp32")


@pytest.mark.parametrize("verb", ["run", "train"])
def test_this_machine_refuses_a_run_of_over_a_day(tmp_path, monkeypatch, verb):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    study = write_study(tmp_path, **LARGE, **ENDLESS)
    refusal = as_json(verb, study, status=2)["error"]
    assert all(words in refusal for words in (" days on its CPU", "GFLOP/s", "device: cpu"))
    assert "days on its CPU" in as_json("plan", study)["device"]["reason"]
    written = write_study(tmp_path, **LARGE, **ENDLESS, compute={"device": "cpu"})
    assert planner.plan_study(mixlab.load(written)).pending


def test_nothing_runs_on_a_guess_and_a_queued_study_gets_its_device_when_it_starts(
    tmp_path, monkeypatch, cluster
):
    monkeypatch.setenv("MIXLAB_DATA_ROOTS", str(tmp_path))
    study = write_study(tmp_path)
    with pytest.raises(UnavailableError, match="does not answer"):
        mixlab.run(study)
    study_id = queue.submit(planner.plan_study(load_submitted(study.read_text())))
    with pytest.raises(UnavailableError, match="does not answer"):
        plan_job(*queue.jobs())

    cluster(gpu=True)
    plan = plan_job(*queue.jobs())
    assert plan.runs[0].train.step.recipe.precision == "bf16"
    assert StudyRecorder(plan, *queue.jobs()).id == study_id
    assert [run.id for run in mixlab.results(study_id).runs] == [plan.runs[0].id]
    cluster(gpu=False)
    assert plan_revision(study_id).runs[0].id == plan_job(*queue.jobs()).runs[0].id
    assert plan_revision(study_id).runs[0].id == plan.runs[0].id
