"""What the real MLflow shows of studies with branches, matched caches or a published model."""

import json

from tests.commands import command
from tests.examples import do_steps, published_model, write_study

GIST = {"model.attention": {"kind": "gist", "window": 4}}


def run_with_mlflow(study, services):
    output, errors = command("run", study, "--json", services=services)
    assert not any("MLflow" in note for note in json.loads(output)["notes"])
    assert "MLflow could not" not in errors


def test_a_run_with_branches_has_one_curve_and_each_step_once(tmp_path, services, tracked):
    phases = {
        "a": {"mixture": {"shares": {"text": 1}, "tokens": 1024}},
        "b": {"mixture": {"shares": {"code": 1}, "tokens": 1024}, "packing": "best_fit"},
    }
    trunk = {"shares": {"code": 0.5, "text": "rest"}, "tokens": 1024}
    evals = [{"every": 2, "max_bytes": 200}]
    study = write_study(tmp_path, name="branches", mixture=trunk, phases=phases, evals=evals)
    run_with_mlflow(study, services)
    (child,) = tracked("branches", "run").values()
    assert sorted(point.value for point in tracked.history(child, "step")) == [7]
    steps = [point.step for point in tracked.history(child, "loss")]
    assert len(steps) == len(set(steps)) == 8


def test_a_task_whose_cache_matches_another_arms_is_filled_in(tmp_path, services, tracked):
    task = {"kind": "recall", "pairs": 4, "lengths": [40, 60], "samples": 3}
    matched = {"evals.recall.cache": {"kind": "snapkv", "match": "gist", "window": 4}}
    arms = [{"name": "gist", "set": GIST}, {"name": "snapkv", "set": matched}]
    evals = [{"name": "recall", "task": task}]
    do_steps(study := write_study(tmp_path, name="matched", evals=evals, arms=arms, seeds=2))
    run_with_mlflow(study, services)
    children = tracked("matched", "run").values()
    assert ["recall/likelihood" in child.data.metrics for child in children] == [True] * 4


def test_a_published_model_is_filled_in_with_or_without_training(tmp_path, services, tracked):
    published_model(tmp_path / "model", "qwen2")
    further = GIST | {"mixture": {"shares": {"text": 1}, "tokens": 256}}
    arms = [{"name": "as-is"}, {"name": "gist", "set": further}]
    model = {"from": "model", "context": 64}
    do_steps(study := write_study(tmp_path, name="published", model=model, mixture=None, arms=arms))
    run_with_mlflow(study, services)
    children = tracked("published", "run").values()
    assert ["bpb/text" in child.data.metrics for child in children] == [True] * 2
