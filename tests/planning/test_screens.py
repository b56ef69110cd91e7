"""What any arm redacts or may not use reaches nothing that the arms share."""

import json

import pyarrow.parquet as pq
import pytest

import mixlab
from mixlab.data import size_estimate
from mixlab.data.split import unit_hash
from mixlab.lineage.trained_runs import read_batch
from mixlab.tracking.mlflow_logger import _flatten
from tests.commands import command
from tests.data.corpora import prose, saved_records
from tests.examples import do_steps, recorded, stored, write_study

KEY, NAME, WORD, TERM = "hf_" + "QZ" * 17, "jqjqjqjq", "xkxkxkxk", "vwvwvwvw"
PRIVATE = ("QZQZ", "jqjq", "xkxk", "vwvw")
OPT_OUT, LICENCE = {"kind": "opt_out", "files": "out.txt"}, {"kind": "licence", "allow": "mit"}
BPE = {"kind": "bpe", "vocab_size": 600}
HELD_OUT = 0.2


def record(number, addition="", **fields):
    return {"text": f"{addition} {prose(number)[:300]}", "license": "mit", "id": number} | fields


def is_held(each):
    return unit_hash(each["text"].encode()) <= HELD_OUT


def study(folder, records, cleaners=(), source=None, **changes):
    """Its first arm cleans nothing, and each other has one entry of `cleaners`."""
    saved_records(folder / "web.jsonl", records)
    (folder / "out.txt").write_text("gone\n")
    arms = [{"name": f"a{n}", "set": {"sources.web.clean": c}} for n, c in enumerate(cleaners)]
    settings = {
        "sources": {"web": {"path": "web.jsonl", "held_out": HELD_OUT} | (source or {})},
        "mixture": {"shares": {"web": 1}, "tokens": 512},
        "arms": [{"name": "raw"}, *arms],
        "tokenizer": BPE,
    }
    return write_study(folder, **settings | changes)


def private_records():
    for number in range(0, 200, 5):
        yield record(number, f"the key {KEY} is here")
        yield record(number + 1, f"write to {NAME}@example.org now")
        yield record(number + 2, f"{WORD} " * 3, repo="gone")
        yield record(number + 3, f"{TERM} " * 3, license="gpl-3.0")
        yield record(number + 4)


def text_of(plan, node):
    with stored(plan, node).open_folder() as folder:
        return "".join(
            str(pq.read_table(path).to_pylist()) if path.suffix == ".parquet" else path.read_text()
            for path in folder.iterdir()
        )


def found_in(text):
    return [word for word in PRIVATE if word in text]


@pytest.mark.parametrize("large", [False, True])
def test_no_tokenizer_scored_text_or_item_has_it(tmp_path, monkeypatch, large):
    monkeypatch.setattr(size_estimate, "SAMPLE_DOCUMENTS", 150 if large else 1000)
    evals = [
        {"task": "bpb", "max_bytes": 3000},
        {"task": {"kind": "position", "samples": 8}},
        {"task": {"kind": "needle", "text": "web.jsonl", "samples": 2}, "generate": False},
    ]
    settings = {"evals": evals, "model": {"layers": 1, "width": 16, "heads": 2, "context": 128}}
    raw = mixlab.plan(study(tmp_path, private_records(), **settings)).only_data()
    do_steps(raw)
    for kind in ("tokenizer", "task"):
        texts = (text_of(raw, node) for node in raw.nodes if node.step.kind == kind)
        assert found_in("".join(texts)) == [*PRIVATE]

    cleaners = [["secrets", OPT_OUT], ["emails", LICENCE]]
    do_steps(plan := mixlab.plan(study(tmp_path, private_records(), cleaners, **settings)))
    assert len({(run.tokenizer, run.basis("bpb/web")) for run in plan.runs}) == 1
    shared = ("tokenizer", "screen", "text_leaks", "task", "bpb", "score")
    for node in (node for node in plan.nodes if node.step.kind in shared):
        assert found_in(text_of(plan, node)) == [], node.label
    params = dict(
        _flatten(plan.runs[0].tokenizer.step.model_dump(mode="json"))
    )  # as MLflow gets them
    assert plan.runs[0].tokenizer.step.screens[0].digest in params["screens"]
    scored = plan.runs[0].evals["bpb/web"].inputs["documents"]
    held = [each for each in private_records() if is_held(each)]
    assert plan.artifacts[scored.key].facts["dropped"] == sum(r["id"] % 5 in (2, 3) for r in held)
    assert "the key  is here" in text_of(plan, scored)


def trained_again(plan):
    return [node.label for node in plan.pending if node.step.kind in ("tokenizer", "train")]


@pytest.mark.parametrize("where", ["nowhere", "held out", "unsampled", "a large source"])
def test_a_sample_without_such_text_retrains_nothing(tmp_path, monkeypatch, where):
    monkeypatch.setattr(
        size_estimate, "SAMPLE_DOCUMENTS", 50 if where == "a large source" else 1000
    )
    records, tokenizer = [record(number) for number in range(100)], BPE
    keys = (record(number, KEY) for number in range(100, 200))
    if where == "held out":
        records.append(next(filter(is_held, keys)))
    elif where == "unsampled":  # under half of the texts are taken, and so not the first
        records = [next(r for r in keys if not is_held(r)), *map(record, range(200, 1100))]
        tokenizer = BPE | {"sample_bytes": 10**5}
    do_steps(before := mixlab.plan(study(tmp_path, records, tokenizer=tokenizer)))
    after = mixlab.plan(study(tmp_path, records, ["secrets", OPT_OUT], tokenizer=tokenizer))
    assert trained_again(after) == ["train a0 seed=0", "train a1 seed=0"]
    assert after.runs[0].id == before.runs[0].id
    assert after.complete(after.runs[0]) == (where in ("nowhere", "unsampled"))


def test_a_cleaner_that_finds_nothing_more_keeps_the_screened_tokenizer(tmp_path):
    records = [record(number, KEY * (number % 2)) for number in range(40)]
    lists = [[], ["secrets"], ["emails", "secrets", OPT_OUT, LICENCE]]
    raw, *screened = (mixlab.plan(study(tmp_path, records, each)).runs[0] for each in lists)
    assert raw.tokenizer.key != screened[0].tokenizer.key
    assert screened[0].id == screened[1].id


def test_a_source_without_a_share_is_screened_for_the_tokenizer(tmp_path):
    sources = {"text": "text.jsonl", "web": {"path": "web.jsonl", "clean": ["secrets"]}}
    mixture = {"shares": {"text": 1}, "tokens": 512}
    plan = mixlab.plan(study(tmp_path, private_records(), sources=sources, mixture=mixture))
    do_steps(data := plan.only_data())
    assert found_in(text_of(data, plan.runs[0].tokenizer)) == [*PRIVATE[1:]]


def test_nothing_left_to_score_is_refused_before_training(tmp_path):
    records = [r | {"license": "gpl"} if is_held(r) else r for r in map(record, range(40))]
    plan = mixlab.plan(study(tmp_path, records, [LICENCE]))
    with pytest.raises(mixlab.InputError, match="Raise the source's `held_out`"):
        do_steps(plan)
    assert not any(run.train.key in plan.artifacts for run in plan.runs)


def test_fields_that_become_text_and_broken_records_hide_it_too(tmp_path):
    records = [record(number, asked={"by": f"{NAME}@example.org"}) for number in range(40)]
    markers = {"kind": "markers", "prompt": "asked.by", "length": True}
    source = {"clean": ["emails"], "transforms": markers}
    (run,) = recorded(study(tmp_path, records, source=source, tokenizer="bytes")).runs
    batches = json.dumps([read_batch(run.id, step) for step in range(2)])
    assert "<EMAIL>" in batches
    assert found_in(batches) == []

    path = saved_records(tmp_path / "broken.jsonl", [*records, {"text": [KEY]}])
    printed = command("data", path, "--clean", "--skip-broken", "--print-skipped")[0]
    assert "not a string" in printed
    assert found_in(printed) == []
