"""Any study is planned or refused after a bounded amount of work, which is counted in calls."""

import json
import random
import sys
import tracemalloc
from contextlib import suppress
from fractions import Fraction

import pytest
from pydantic import ValidationError

import mixlab
from mixlab import InputError
from mixlab.data.mixture import apportion
from mixlab.data.sources.recall import RecallFile, recall_documents
from mixlab.study import limits
from tests.examples import write_study
from tests.release.surface import settings_classes

SOURCES = {"text": "text.jsonl", "code": "code.jsonl"}
BRIEF = {"shares": {"text": 1}, "tokens": 512, "max_epochs": 1e12}
MODEL = {"layers": 1, "width": 32, "heads": 2, "context": 64}


def plan_within(calls, folder, **changes):
    """Fails at the first call too many, so a study that would take for ever does not."""
    (folder / "task.jsonl").write_text(json.dumps({"question": "q", "answer": "a"}))
    study = write_study(folder, **{"mixture": BRIEF, "compute": {"device": "cpu"}} | changes)
    made = 0

    def count(frame, event, argument):
        nonlocal made
        if (made := made + (event == "call")) > calls:
            pytest.fail(f"planning {[*changes]} made over {calls:,} calls")

    sys.setprofile(count)
    try:
        return mixlab.plan(study).to_dict()
    finally:
        sys.setprofile(None)


@pytest.fixture(autouse=True)
def _warm(tmp_path, home):
    """Imports and validators are built once, at a cost that no study decides."""
    mixlab.plan(write_study(tmp_path, **draws(1))).to_dict()


def rates(count):
    return [1e-4 + n * 1e-7 for n in range(count)]


def mixes(depth):
    sources = SOURCES | {"a0": {"mix": {"text": 1}}, "b0": {"mix": {"code": 1}}}
    for n in range(depth):
        sources |= {f"{x}{n + 1}": {"mix": {f"a{n}": 0.3, f"b{n}": "rest"}} for x in "ab"}
    return {"sources": sources, "mixture": BRIEF | {"shares": {f"a{depth}": 1}, "tokens": "900T"}}


def chain(length):
    names = ["main", *(f"p{n}" for n in range(length))]
    return {"phases": {names[n + 1]: {"from": names[n], "mixture": BRIEF} for n in range(length)}}


def merges(depth):
    phases, parents = {}, {}
    for n in range(depth):
        phases[f"p{n}"] = parents | {"mixture": BRIEF}
        phases[f"q{n}"] = parents | {"mixture": BRIEF | {"tokens": 1024}}
        parents = {"from": [f"p{n}", f"q{n}"], "merge": {"kind": "average"}}
    return {"phases": phases}


def likes(length):
    sets = ({"set": {f"sources.s{n}": "text.jsonl"}, "name": f"a{n}"} for n in range(length))
    return {"arms": [arm | ({"like": f"a{n - 1}"} if n else {}) for n, arm in enumerate(sets)]}


def draws(count, sources=SOURCES):
    shares = {"dirichlet": dict.fromkeys(sources, 1)}
    return {"random": {"draws": count, "vary": {"mixture.shares": shares}}}


def evals(count, **settings):
    return {"evals": [{"name": f"e{n}", "max_bytes": 100 + n} | settings for n in range(count)]}


def text(**settings):
    return {"sources": SOURCES | {"text": {"path": "text.jsonl"} | settings}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (mixes(40), "sources.a9.mix: a mix may have 1,000 parts"),
        (likes(400), r"arms\[300\]: .* may have 300 overrides"),
        ({"vary": {"train.lr": rates(60), "train.dropout": rates(60)}}, "makes 3,600 arms"),
        ({"vary": {f"train.x{n}": [1] for n in range(301)}}, "may have 300 overrides"),
        (draws(2000, [f"s{n}" for n in range(99)]), "100,000 values drawn"),
        (chain(100) | {"seeds": 1000}, "500,000 values in the settings"),
        ({"evals": [*"abc"], "seeds": 10_000} | chain(2), "50,000 steps"),
        ({"evals": ["bpb"] * 1001}, "evals: a list of settings may have 1,000 entries"),
        ({"name": "x" * 10_001}, "may have 10,000 characters"),
        ({"model": {"context": "1T"}}, "model.context: .* less than or equal to 1048576"),
        (text(clean=[{"kind": "near_duplicates", "bands": "1M"}]), "less than or equal to 256"),
        (text(path="builtin:recall?length=900000000&documents=1"), "up to 1,048,576 characters"),
        (text(path="*/../" * 30 + "text.jsonl"), "no `..` after a wildcard"),
        (text(path="**/*/" * 9), r"`\*\*` 3 times"),
        (text(path="**/" * 30 + "absent"), "nothing is at"),
        ({"tokenizer": {"kind": "bpe", "split": r"(\w+)+;"}}, "backtracks without end"),
        ({"vary": {"sources.text.held_out": [r * 100 for r in rates(40)]}}, "in 32 ways"),
        (
            {"mixture": BRIEF | {"shares": {"text": 1e-300, "code": "rest"}, "hold": "text"}},
            "countless tokens",
        ),
    ],
)
def test_a_study_over_a_limit_is_refused_early(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        plan_within(300_000, tmp_path, **changes)


@pytest.mark.parametrize("changes", [merges(50), chain(100), mixes(7)])
def test_deep_studies_take_work_in_proportion(tmp_path, changes):
    assert len(plan_within(300_000, tmp_path, **changes)["runs"]) == 1


def test_any_mixture_of_excesses_takes_work_in_proportion_to_the_limits(tmp_path, monkeypatch):
    """At a hundredth of the limits, so that it is quick."""
    for limit in (limits.SETTINGS, limits.DRAWS, limits.STEPS, limits.LAYOUTS):
        monkeypatch.setattr(limit, "most", limit.most // 100)
    matched = {"task": "task.jsonl", "cache": {"kind": "snapkv", "match": "gist"}}
    excesses = [
        mixes,
        chain,
        merges,
        likes,
        draws,
        evals,
        lambda n: evals(n, every=1) | {"mixture": BRIEF | {"tokens": 256 * n + 512}},
        lambda n: {"seeds": n},
        lambda n: {"vary": {"train.lr": rates(n + 1)}},
        lambda n: {"vary": {"model.context": [*range(8, 9 + n)]}, "packing": "best_fit"},
        lambda n: {"tune": {"train.dropout": rates(n + 1)}},
        lambda n: {"scales": {f"s{k}": {"train.batch": k + 1} for k in range(n)}},
        lambda n: {"model": MODEL | {"layers": 10 * n}, "match": "flops"},
        lambda n: {"evals": [matched], "vary": {"model.attention": ["full", "gist"]}, "seeds": n},
    ]
    draw, planned = random.Random(0), 0
    for _ in range(24):
        changes = {}
        for excess in draw.sample(excesses, 3):
            changes |= excess(draw.choice([1, 2, 3, 7, 20, 90]))
        with suppress(InputError):
            planned += bool(plan_within(400_000, tmp_path, **changes))
    assert 4 <= planned <= 20


def test_the_cost_of_many_sinks_is_estimated_in_little_memory(tmp_path):
    model = MODEL | {"context": 1, "attention": {"kind": "gist", "sinks": 4096}}
    tracemalloc.start()
    try:
        assert mixlab.plan(write_study(tmp_path, model=model)).to_dict()["cost"]["flops"] > 0
        assert tracemalloc.get_traced_memory()[1] < 300 * 10**6
    finally:
        tracemalloc.stop()


def test_every_count_keeps_the_bound_that_its_setting_declares():
    checked = 0
    for cls in settings_classes():
        for name, field in cls.model_fields.items():
            for most in (m.le for m in field.metadata if type(getattr(m, "le", None)) is int):
                with pytest.raises(ValidationError) as refusal:
                    cls.model_validate({name: most + 1})
                checked += any(e["type"] == "less_than_equal" for e in refusal.value.errors())
    assert checked > 30


def test_shares_are_apportioned_by_largest_remainder():
    shares = {"a": Fraction(1, 6), "b": Fraction(1, 6), "c": Fraction(1, 4), "d": Fraction(1, 10)}
    assert apportion(10, shares) == {"a": 2, "b": 2, "c": 4, "d": 2}
    assert apportion(6, shares) == {"a": 2, "b": 1, "c": 2, "d": 1}


def test_a_generated_source_is_made_only_where_it_is_read():
    file = RecallFile(2, 400_000, 2001)
    with file.open() as stream:
        stream.seek(3 * file.size // 2001)
        fourth = json.loads(stream.readline())["text"]
        stream.seek(-3, 2)
        assert stream.read() == b'"}\n'
    assert fourth.encode() == recall_documents(2, 400_000, 2, [0, 2, 400_000, 2])[1].tobytes()
