"""What would make a task's score mislead is refused before anything is trained."""

import json

import pytest

import mixlab
from mixlab import InputError
from mixlab.evals.checks import require_fit
from mixlab.evals.items import Item, Task
from mixlab.evals.settings import Evaluation
from tests.examples import do_steps, write_study

BPE = {"kind": "bpe", "vocab_size": 300}


def study(folder, long=0, evaluation=None, **changes):
    sizes = [1] * (10 - long) + [100] * long
    items = [
        {"query": f"{n}" + "?!" * s, "choices": ["x", "y"], "gold": n % 2}
        for n, s in enumerate(sizes)
    ]
    (folder / "own.json").write_text(json.dumps(items))
    evals = [{"task": "own.json"} | (evaluation or {})]
    return write_study(folder, **{"tokenizer": "bytes", "evals": evals} | changes)


def test_a_plan_estimates_the_context_that_a_task_needs(tmp_path):
    def notes(*given):
        return " ".join(mixlab.plan(study(tmp_path, *given)).to_dict()["notes"])

    assert "a `context` of about 203" in notes(2)
    assert notes(1) == notes(2, {"context": 203}) == notes(2, {"too_long": "skip"}) == ""


def test_no_subtask_may_vanish():
    with pytest.raises(InputError, match="and none of b"):
        require_fit({"a": [1] * 99, "b": [9]}, 8)


@pytest.mark.parametrize(
    ("long", "evaluation", "message"),
    [
        (2, {}, "8 of its 10 items fit"),
        (0, {"shots": 10}, "Lower `shots`"),
        (
            0,
            {"task": {"kind": "recall", "pairs": 4, "lengths": [32, 128], "samples": 2}},
            "2 of its 4",
        ),
    ],
)
def test_what_needs_the_tokenizer_is_refused_before_training(tmp_path, long, evaluation, message):
    plan = mixlab.plan(study(tmp_path, long, evaluation, tokenizer=BPE))
    with pytest.raises(InputError, match=message):
        do_steps(plan)
    assert not any(run.train.key in plan.artifacts for run in plan.runs)


@pytest.mark.parametrize(
    "evaluation",
    [{"max_tokens": 5}, {"temperature": 1}, {"seed": 1, "limit": 2}, {"task": "piqa", "seed": 1}],
)
def test_a_setting_without_effect_is_refused(tmp_path, evaluation):
    with pytest.raises(InputError, match="has no effect on"):
        mixlab.plan(study(tmp_path, 0, evaluation))


def test_a_score_with_a_constant_answer_gets_a_new_key_in_the_same_run(tmp_path):
    (tmp_path / "own.csv").write_text("prompt,answer\na,True\nb,True\nc,False\n")
    (run,) = mixlab.plan(write_study(tmp_path, evals=[{"task": "own.csv", "leaks": "score"}])).runs
    assert run.evals["own/*"].key != run.evals["own/*"].own_key


def test_a_setting_may_serve_only_one_arm(tmp_path):
    varied = study(tmp_path, 0, {"seed": 1}, vary={"evals.own.shots": [0, 1]})
    assert len({run.id for run in mixlab.plan(varied).runs}) > 1


def test_a_limit_samples_and_a_match_hides_the_question():
    task = Task(judge="text", items=tuple(Item(answers=(str(n),)) for n in range(100)))
    chosen = Evaluation(task="piqa", limit=10).scoring.select_items(task)
    assert len(chosen) == 10
    assert max(int(item.answers[0]) for item in chosen) > 50
    assert (
        Evaluation.from_stored({"task": "piqa", "limit": 10}).scoring.select_items(task)
        == task.items[:10]
    )
    caches = ({"match": "gist"}, {"ratio": 0.5}, {"match": "gist", "question": "seen"})
    found = (Evaluation(task="piqa", cache={"kind": "snapkv"} | own).cache for own in caches)
    assert [policy.question for policy in found] == ["hidden", "seen", "seen"]
