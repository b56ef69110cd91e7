"""The `python` and `field` kinds."""

import json
from datetime import date
from decimal import Decimal

import pytest

import mixlab
from mixlab.data.cleaning import CLEANERS
from mixlab.data.reading.records import Document
from mixlab.errors import InputError
from mixlab.lineage.trained_runs import read_batch
from tests.examples import do_steps, recorded, write_study
from tests.usercode.ideas import write_code, write_quiz

IDEAS = """
import os
from os import system

import numpy as np


def keep(record, most=100):
    return np.bool_(int(record["text"].split()[1]) < most and record["meta"]["side"] == "even")

def shout(record):
    return record["text"].upper()

def sign(record, rng):
    return f"{record['id']}:{rng.random():.3f}:{record['text']}"

def forgot(record):
    record["text"]

def lookup(record):
    return record["absent"]

def margin(item, only=None):
    if only in (None, item["answer"].strip()):
        return item["logprobs"][item["answers"].index(item["answer"])] - min(item["logprobs"])

def accuracy(item):
    return 1
"""


def python(name, /, **settings):
    return {"kind": "python", "function": f"ideas.py:{name}", **settings}


@pytest.fixture
def scored(tmp_path):
    """Writes a study of a source whose n-th record has the score n % 5."""
    records = (
        {"id": f"n{n}", "content": f"item {n} " + f"w{n} " * 9, "score": n % 5}
        | {"meta": {"side": "odd" if n % 2 else "even"}}
        for n in range(200)
    )
    write_code(tmp_path, {"ideas.py": IDEAS, "web.jsonl": "\n".join(map(json.dumps, records))})

    def write(source=(), **changes):
        sources = {"web": {"path": "web.jsonl", "held_out": 0.1, **dict(source)}}
        mixture = {"shares": {"web": 1}, "tokens": 512}
        return write_study(tmp_path, sources=sources, mixture=mixture, **changes)

    return write


def trained_on(run):
    rows = (row for step in (0, 1) for row in read_batch(run.id, step)["sequences"])
    return [part for row in rows for part in row["documents"]]


def test_filters_are_listed_several_times_and_leave_the_scored_text_alone(scored):
    clean = [
        {"kind": "field", "field": "score", "min": 2},
        {"kind": "field", "field": "id", "values": [f"n{n}" for n in range(20, 200)]},
        python("keep"),
        python("keep", args={"most": 150}),
    ]
    arms = [{"name": "all"}, {"name": "some", "set": {"sources.web.clean": clean}}]
    arms += [{"name": "best", "like": "some", "set": {"sources.web.clean.score.min": 4}}]
    plan = recorded(scored(arms=arms))
    for run, least in zip(plan.runs[1:], (2, 4), strict=True):
        numbers = {int(part["id"][1:]) for part in trained_on(run)}
        assert numbers <= {n for n in range(20, 100, 2) if n % 5 >= least}
        assert min(n % 5 for n in numbers) == least
        cleaned = plan.artifacts[run.last.chains["web"].cleaned.key]
        assert cleaned.facts["skipped"].keys() == {"score", "id", "keep"}
    held_out = [plan.artifacts[run.evals["bpb/web"].key].facts["bytes"] for run in plan.runs]
    assert len({run.basis("bpb/web") for run in plan.runs}) == len({*held_out}) == 1
    with pytest.raises(InputError, match="2 entries are called 'field'"):
        mixlab.load(scored({"clean": clean}, vary={"sources.web.clean.field.min": [1, 2]}))


def test_transforms_apply_in_order_with_seeded_draws(scored):
    transforms = [python("shout"), python("sign")]
    plan = recorded(
        scored({"transforms": transforms}, vary={"sources.web.transforms.sign.seed": [0, 1]})
    )
    draws = []
    for run in plan.runs:
        parts = [part for part in trained_on(run) if part["text"].startswith(f"{part['id']}:")]
        whole = {part["id"]: part["text"].split(":") for part in parts if "ITEM" in part["text"]}
        draws.append({name: draw for name, (_, draw, _) in whole.items()})
    assert len({*draws[0].values()}) > 2
    assert draws[0].keys() == draws[1].keys()
    assert draws[0] != draws[1]


def test_metrics_are_means_over_the_items_that_have_a_value(scored, tmp_path):
    metrics = [
        python("margin"),
        *(python("margin", name=n, args={"only": n}) for n in ("x", "longer")),
    ]
    do_steps(
        plan := mixlab.plan(scored(evals=[{"task": write_quiz(tmp_path), "metrics": metrics}]))
    )
    scores = plan.artifacts[plan.runs[0].evals["quiz/*"].key].scores
    assert scores["longer"] == 0 < scores["x"]
    assert scores["margin"] == pytest.approx(scores["x"] / 2)
    primary = scored(evals=[{"task": "quiz.jsonl", "metrics": metrics}], primary="quiz/margin")
    assert mixlab.plan(primary).study.primary == ("quiz/margin",)
    for evaluation, words in [
        (
            {"task": "quiz.jsonl", "metrics": python("margin", name="bits_per_byte")},
            "cannot be called 'bits_per_byte'",
        ),
        ({"task": "quiz.jsonl", "metrics": python("accuracy")}, "cannot be called 'accuracy'"),
        ({"task": "quiz.jsonl", "metrics": [python("margin")] * 2}, "cannot be called 'margin'"),
        ({"task": "bpb", "metrics": python("margin")}, "no effect on `bpb`"),
    ]:
        with pytest.raises(InputError, match=words):
            mixlab.load(scored(evals=[evaluation]))


@pytest.mark.parametrize(
    ("cleaner", "words"),
    [
        (python("forgot"), r"ideas.py:forgot returned None for the document 'n\d+'. Return True"),
        (python("lookup"), "ideas.py, line 21, in lookup: KeyError: 'absent'"),
        (python("kep"), "defines no function 'kep'. Did you mean 'keep'"),
        (python("system"), "defines no function 'system'"),
        (python("os.system"), "write the file and the function"),
        (python("keep", args={"least": 1}), "cannot take a dict and its `args`"),
        ({"kind": "field", "field": "scor", "min": 1}, "no value .* Did you mean 'score'"),
        ({"kind": "field", "field": "meta.side", "min": 1}, "needs a number"),
        ({"kind": "field", "field": "score"}, "needs either a range"),
        ({"kind": "field", "field": "score", "min": 2, "max": 1}, "is above `max`"),
    ],
)
def test_a_wrong_filter_is_refused_while_planning(scored, cleaner, words):
    with pytest.raises(InputError, match=words):
        mixlab.plan(scored({"clean": cleaner}))


def kept(values, /, **settings):
    judge = CLEANERS.parse({"kind": "field", "field": "score", **settings}).judge(None)
    return [value for value in values if not judge(Document("a", "", {"score": value}), None)]


def test_a_field_is_read_as_tables_and_parquet_files_have_it():
    assert kept([Decimal("2.5"), Decimal("2.4")], min=2.5) == [Decimal("2.5")]
    assert kept(["nan", " en ", "NA", "de"], values=["nan", "en"]) == ["nan", " en "]
    assert kept([date(2024, 1, 2), "2024-01-03"], values="2024-01-02") == [date(2024, 1, 2)]


def test_a_field_is_compared_as_a_number_and_with_its_bounds():
    assert kept([2.49, 2.5, "2.5", " 10 ", "1e-3", 3], min=2.5) == [2.5, "2.5", " 10 ", 3]
    assert kept([-1, 0, 1, 2], min=0, max=1) == [0, 1]
    assert kept(["en", "EN", "de", 3, "3.0", 4], values=["en", 3]) == ["en", 3, "3.0"]
    assert kept([True, False, "True", "false", 1, 0], values=True) == [True, "True", 1]


@pytest.mark.parametrize("value", [None, "", " ", float("nan"), "NaN", "NA", "#N/A", "NULL"])
def test_a_missing_value_is_an_error_unless_the_study_says_what_to_do(value):
    assert (len(kept([value], min=1, missing="keep")), kept([value], max=1, missing="drop")) == (
        1,
        [],
    )
    with pytest.raises(InputError, match="`missing: keep` or `missing: drop`"):
        kept([value], min=1)


WHOLE = """
def keep(record):
    return record.get("html", "").endswith("<1>")

def tail(record):
    return record["id"] + record.get("html", "")[-3:]
"""


def test_long_fields_reach_functions_and_field_filters_and_change_no_other_arm(scored, tmp_path):
    records = (
        {"id": f"n{n}", "text": f"item {n} " * 9, "html": "x" * 5000 + f"<{n % 2}>"}
        | {"meta": {"score": n % 3, "each": [0] * 2000}}
        for n in range(60)
    )
    write_code(tmp_path, {"ideas.py": WHOLE, "web.jsonl": "\n".join(map(json.dumps, records))})
    nested = {"kind": "field", "field": "meta.score", "min": 2, "missing": "keep"}
    own = {"clean": [python("keep")], "subset": 0.9, "transforms": [python("tail")]}
    arms = [{"name": "all"}, {"name": "field", "set": {"sources.web.clean": [nested]}}]
    arms += [{"name": "own", "set": {f"sources.web.{key}": value for key, value in own.items()}}]
    alone = mixlab.plan(scored()).runs[0].id
    baseline, by_field, by_function = recorded(scored(arms=arms)).runs
    assert {int(part["id"][1:]) % 3 for part in trained_on(by_field)} == {2}
    texts = [part["text"] for part in trained_on(by_function) if "<" in part["text"]]
    assert {text[text.index("<") :][:3] for text in texts if ">" in text} == {"<1>"}
    assert baseline.id == alone
    assert baseline.basis("bpb/web") == by_field.basis("bpb/web") == by_function.basis("bpb/web")
