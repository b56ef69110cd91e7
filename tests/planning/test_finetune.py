import json

import numpy as np
import pytest

import mixlab
from mixlab.data.rows import fill_rows
from mixlab.data.tokenizers.raw_bytes import Bytes
from mixlab.errors import InputError
from mixlab.evals.answer_match import is_balanced
from mixlab.evals.finetune_batches import FinetuneBatches
from mixlab.evals.items import Item
from mixlab.evals.settings import FineTuning
from tests.examples import SHARED_TASKS, do_steps, read_tasks, recorded, write_study

TUNING = {"steps": 150, "batch": 8, "lr": 0.01}
MINE = {"task": "mine", "leaks": "score"}  # Its tests repeat its training pairs on purpose.


def write_splits(folder):
    """One structural case cannot be learned, since its answers are unlike any in training."""
    folder.mkdir()
    pairs = [f"{letter}\t({letter})" for letter in "abcd"]
    (folder / "train.tsv").write_text("\n".join(pairs * 5))
    (folder / "test.tsv").write_text("\n".join(pairs))
    gen = ["a\t(a)\tprim", "b\t(b)\tprim", "c\t(c)\tother", "d\t((d))\tpp_recursion"]
    (folder / "gen.tsv").write_text("\n".join(gen))


def test_only_the_answer_and_its_end_are_learned(tmp_path):
    items = [Item(question=f"q{n} =>", answers=(f" a{n}",)) for n in range(6)]
    lessons = FinetuneBatches(
        items, tokenizer := Bytes().load(tmp_path), 24, FineTuning(batch=3, steps=2), seed=0
    )
    rows = [row.segments for step in (0, 1) for row in lessons.at(step)]
    _, targets, _ = fill_rows(rows, 24, tokenizer.eos)
    learned = np.where(targets == tokenizer.eos, ord("."), targets)[targets >= 0]
    assert sorted(bytes(learned.tolist()).decode().split()) == [f"a{n}." for n in range(6)]


def test_a_fine_tune_is_a_cached_step_scored_by_split_group_and_case(tmp_path):
    write_splits(tmp_path / "mine")
    recorded(write_study(tmp_path, evals=[MINE | {"finetune": TUNING}]))
    found = mixlab.results("small")
    accuracies = {
        name.removesuffix("/accuracy"): value
        for name, value in found.runs[0].metrics.items()
        if name.endswith("/accuracy")
    }
    assert accuracies == {
        "mine/test": 1,
        "mine/gen": 0.75,
        "mine/gen/lexical": 1,
        "mine/gen/structural": 0,
        "mine/gen/lexical/prim": 1,
        "mine/gen/lexical/other": 1,
        "mine/gen/structural/pp_recursion": 0,
    }
    assert found.runs[0].metrics["mine/gen/structural/balanced"] == 1
    fewer = write_study(tmp_path, evals=[MINE | {"finetune": TUNING, "limit": 1}])
    assert {label.split()[0] for label in do_steps(fewer)} == {"score"}
    with pytest.raises(InputError, match="4 of its 4 items are in the training text"):
        do_steps(write_study(tmp_path, evals=[{"task": "mine", "finetune": TUNING}]))


def test_a_fine_tune_that_diverges_marks_its_run(tmp_path):
    write_splits(tmp_path / "mine")
    recorded(write_study(tmp_path, evals=[MINE | {"finetune": TUNING | {"lr": 1e30}}]))
    (run,) = mixlab.results("small").runs
    assert (run.status, run.metrics, "in fine-tuning" in run.error) == ("diverged", {}, True)


@pytest.mark.parametrize(
    ("splits", "message"),
    [({"test": "train"}, "the same file"), ({"test": "dev"}, "the split 'dev' must be one file")],
)
def test_wrong_splits_are_refused_by_the_plan(tmp_path, splits, message):
    write_splits(tmp_path / "mine")
    with pytest.raises(InputError, match=message):
        mixlab.plan(
            write_study(tmp_path, evals=[{"task": {"kind": "splits", "path": "mine"} | splits}])
        )


def test_pairs_are_read_with_their_prefix(tmp_path):
    row = {"translation": {"src": "it ran .", "prefix": "quest: ", "tgt": "did it run ?"}}
    (tmp_path / "a.json").write_text(json.dumps(row))
    (task,) = read_tasks(tmp_path / "a.json", format="pairs").values()
    assert (task.items[0].question, task.items[0].answers) == (
        "quest: it ran . =>",
        (" did it run ?",),
    )


def test_brackets():
    assert [is_balanced(text) for text in ("a ( b ( c ) )", "( a", ") (", "( ]")] == [1, 0, 0, 0]


@pytest.mark.long
@pytest.mark.skipif(not SHARED_TASKS.exists(), reason="needs the public tasks")
@pytest.mark.parametrize("name", ["cogs", "cogs-vf", "passivization", "question-formation"])
def test_the_named_tasks_fine_tune(tmp_path, monkeypatch, name):
    monkeypatch.setenv("MIXLAB_TASKS", str(SHARED_TASKS))
    task = {"kind": "splits", "path": name, "train": "test", "test": "dev"}
    evaluation = {"task": task, "finetune": {"steps": 5}, "limit": 1, "max_tokens": 4, "name": "t"}
    model = {"layers": 1, "width": 32, "heads": 2, "context": 1024}
    recorded(write_study(tmp_path, model=model, evals=[evaluation]))
    metrics = mixlab.results("small").runs[0].metrics
    assert metrics["t/gen/scored"] + metrics["t/gen/too_long"] == (21 if "cogs" in name else 1)
    assert 0 < metrics["t/test/likelihood"] < 1
