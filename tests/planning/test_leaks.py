"""Nothing that was trained on is scored."""

import json
import random

import pyarrow.parquet as pq
import pytest

import mixlab
from mixlab.data.reading.records import Document
from mixlab.data.split import steady_share, unit_hash
from mixlab.errors import InputError
from mixlab.model import weights
from tests.commands import as_json
from tests.evals.test_leaks import WORDS
from tests.examples import do_steps, recorded, scores_of, stored, write_jsonl, write_study

ONE = {"shares": {"text": 1}, "tokens": 1024}


def pages(count, seed=0, words=60):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=words)) for _ in range(count)]


def study(folder, sources, **changes):
    for name, texts in sources.items():
        write_jsonl(folder / f"{name}.jsonl", texts)
    given = {"sources": {name: f"{name}.jsonl" for name in sources}, "mixture": ONE}
    return write_study(folder, **given | changes)


def scored(plan, metric, run=0):
    made = stored(plan, plan.runs[run].evals[metric])
    with made.open_file() as path:
        return [row["id"] for row in pq.read_table(path).to_pylist()], made.artifact


def kinds_done(given):
    return sorted({label.split()[0] for label in do_steps(given)})


def test_held_out_text_with_a_copy_in_another_source_is_scored_in_no_arm(tmp_path):
    text = pages(200)
    copied = [page + "\n" for page in text if unit_hash(page.encode()) < 0.05]
    arms = {"mixture": {"shares": {"web": 0, "text": "rest"}, "tokens": 1024}, "seeds": 2}
    arms["vary"] = {"mixture.shares.web": [0, 0.5]}
    labels = do_steps(
        plan := mixlab.plan(
            study(tmp_path, {"text": text, "web": [*copied, *pages(99, 1)]}, **arms)
        )
    )
    assert sum(label.startswith("leaks") for label in labels) == 1
    held_out = plan.artifacts[plan.runs[0].documents["text"].key].facts["held_out_documents"]
    (ids, made), (other_ids, _) = scored(plan, "bpb/text"), scored(plan, "bpb/text", -1)
    assert ids == other_ids
    assert 0 < held_out - len(copied) <= len(ids) < held_out
    assert "have a copy in the training text and were not scored" in made.notes[0]


def test_a_source_of_refetched_pages_is_refused_before_training_unless_every_arm_cleans(tmp_path):
    fetched = {"text": [f"Day {day}\n{page}" for page in pages(40, words=150) for day in range(10)]}
    plan = mixlab.plan(study(tmp_path, fetched))
    with pytest.raises(InputError, match=r"source 'text' have a copy .* near_duplicates"):
        do_steps(plan)
    assert plan.runs[0].train in plan.pending
    leaky = mixlab.plan(study(tmp_path, fetched, evals=[{"leaks": "score"}]))
    assert (kinds_done(leaky), leaky.runs[0].id != plan.runs[0].id) == (["score", "train"], True)
    sources = {"text": {"path": "text.jsonl", "clean": "near_duplicates", "held_out": 0.02}}
    assert "score" in kinds_done(write_study(tmp_path, sources=sources, mixture=ONE))


def write_task(path, pairs):
    path.write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in pairs))


def test_quoted_items_are_counted_and_not_scored_and_a_new_task_trains_nothing(tmp_path):
    pairs = [(f"Where does {WORDS[n]} live?", WORDS[-n]) for n in range(1, 21)]
    write_task(tmp_path / "facts.jsonl", pairs)
    write_task(tmp_path / "known.jsonl", pairs[:8])
    texts = pages(100)
    trained = [f"{page} {' '.join(pairs[n % 8])}" for n, page in enumerate(texts)]
    do_steps(study(tmp_path, {"text": trained}))
    evals = ["bpb", {"task": "facts.jsonl", "generate": False}]
    done = kinds_done(study(tmp_path, {"text": trained}, evals=evals))
    assert done == ["check", "leaks", "score", "task"]
    plan = recorded(tmp_path / "study.json")
    made = plan.artifacts[plan.runs[0].evals["facts/*"].key]
    assert (made.scores["scored"], made.facts["leaked"]) == (12, 8)
    assert "8 of 20 item(s) are in the training text and were not scored." in made.notes

    ask = ("eval", plan.runs[0].id, "--no-generate")
    skipped, kept = (
        as_json(*ask, tmp_path / "facts.jsonl", *more)["tasks"]["facts"]
        for more in ((), ("--leaks", "score"))
    )
    assert (skipped["items"], skipped["leaked"], kept["items"]) == (12, 8, 20)
    assert "8 of its 8 items" in as_json(*ask, tmp_path / "known.jsonl", status=2)["error"]


def test_a_fine_tune_is_not_scored_on_its_own_inputs(tmp_path):
    (tmp_path / "t").mkdir()
    for split, pairs in {"train": "a\tb\nc\td", "test": "a\tb\ne\tf"}.items():
        (tmp_path / "t" / f"{split}.tsv").write_text(pairs)
    plan = recorded(write_study(tmp_path, evals=[{"task": "t", "finetune": {"steps": 1}}]))
    made = plan.artifacts[plan.runs[0].evals["t/test/*"].key]
    assert (made.scores["scored"], made.facts["leaked"]) == (1, 1)


def test_passages_from_a_sources_file_are_held_out_ones(tmp_path):
    texts, position = pages(200), {"kind": "position", "text": "text.jsonl"}
    plan = recorded(study(tmp_path, {"text": texts}, evals=[{"task": position}]))
    share = plan.runs[0].documents["text"].step.share
    held_out = [text for text in texts if unit_hash(text.encode()) <= share]
    with stored(plan, plan.runs[0].evals["position/*"]).open_file() as path:
        passages = [row["answers"][0] for row in pq.read_table(path).to_pylist()]
    task, lines = json.dumps(position), tmp_path / "items.jsonl"
    as_json("eval", plan.runs[0].id, task, "--output", lines, cwd=tmp_path)
    passages += [json.loads(line)["answers"][0] for line in lines.read_text().splitlines()]
    assert len(passages) == 128
    assert all(any(passage in text for text in held_out) for passage in passages)


def test_all_of_a_source_that_nothing_learns_from_is_scored(tmp_path):
    sources = {"text": pages(100), "valid": pages(200, 1)}
    do_steps(plan := mixlab.plan(study(tmp_path, sources)))
    assert len(scored(plan, "bpb/valid")[0]) == 200
    learned = {"kind": "bpe", "vocab_size": 300}
    do_steps(plan := mixlab.plan(study(tmp_path, sources, tokenizer=learned)))
    assert len(scored(plan, "bpb/valid")[0]) < 40


def test_a_score_is_not_computed_again_when_the_search_finds_nothing(tmp_path, monkeypatch):
    write_task(tmp_path / "facts.jsonl", [("Who wrote this book?", "nobody")])
    evals = [{"task": task, "leaks": "score"} for task in ("bpb", "facts.jsonl")]
    do_steps(before := mixlab.plan(write_study(tmp_path, evals=evals)))
    monkeypatch.delattr(weights, "load_decoder")
    do_steps(after := mixlab.plan(write_study(tmp_path, evals=["bpb", "facts.jsonl"])))
    for old, new in zip(before.runs[0].evals.values(), after.runs[0].evals.values(), strict=True):
        assert old.key != new.key
        assert before.artifacts[old.key].digest == after.artifacts[new.key].digest


def share_of(texts):
    return steady_share((Document("", text) for text in texts), by_repository=False)


def test_a_small_source_holds_out_more_and_a_large_one_as_ever():
    assert share_of(pages(2000, words=400)) == 0.02
    assert 0.09 < share_of(pages(300)) <= 0.1
    texts = pages(98, words=3000)
    held_out = [text for text in texts if unit_hash(text.encode()) <= share_of(texts)]
    assert (len(held_out), share_of(texts[::-1])) == (5, share_of(texts))
    assert (share_of(["one text"]), share_of(["x" * 10**7]), share_of(["a", "b"])) == (
        0.1,
        0.02,
        0.02,
    )


def test_the_share_is_a_setting(tmp_path):
    write_jsonl(tmp_path / "text.jsonl", texts := pages(200))
    sources = {"text": {"path": "text.jsonl", "held_out": 0.3}}
    do_steps(plan := mixlab.plan(write_study(tmp_path, sources=sources, mixture=ONE)))
    assert len(scored(plan, "bpb/text")[0]) == sum(
        unit_hash(text.encode()) <= 0.3 for text in texts
    )
    assert scores_of(plan)[0]["bpb/text"] > 0
