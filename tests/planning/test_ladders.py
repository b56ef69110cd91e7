"""A ladder is the runs that one would write by hand, compared within each size."""

import json

import pytest

import mixlab
from mixlab.errors import InputError
from mixlab.steps.data.documents import iter_documents, shards_of
from tests.examples import do_steps, stored, write_study

SMALL, LARGE = 24_576, 98_304  # parameters outside the embeddings
LADDER = {"sizes": ["100k", "25k"], "tokens_per_parameter": 0.125}
SHARES = {"mixture.shares.code": [0, 0.5]}


@pytest.fixture
def plan(tmp_path):
    def planned(scale=None, **changes):
        base = {"model": {"context": 64}, "mixture": {"shares": {"code": 0.5, "text": "rest"}}}
        return mixlab.plan(
            write_study(tmp_path, **base | {"ladder": LADDER} | changes), scale=scale
        )

    return planned


def by_arm(plan, field):
    return {run["arm_name"]: run[field] for run in plan.to_dict()["runs"]}


def totals(plan):
    return [sum(tokens.values()) for tokens in by_arm(plan, "tokens").values()]


def test_each_arm_is_compared_at_its_own_size_and_ratio(plan):
    found = plan(vary=SHARES, ladder=LADDER | {"tokens_per_parameter": [0.25, 0.125]})
    rungs = [f"size={s} tokens_per_parameter={r}" for s in ("25k", "100k") for r in (0.125, 0.25)]
    assert list(by_arm(found, "baseline").items()) == [
        pair
        for rung in rungs
        for pair in ((f"code=0 {rung}", None), (f"code=0.5 {rung}", f"code=0 {rung}"))
    ]
    assert totals(found)[::2] == [SMALL / 8, SMALL / 4, LARGE / 8, LARGE / 4]
    assert not found.confounds
    assert by_arm(plan(), "baseline") == {"size=25k": None, "size=100k": None}


@pytest.mark.parametrize("target", [None, 2 * LARGE // 8])
def test_a_run_is_the_one_written_by_hand(plan, target):
    ladder = plan(vary=SHARES, ladder=LADDER | {"target_tokens": target})
    subset = {"subset": 0.5} if target else {}
    by_hand = plan(
        ladder=None,
        sources={name: {"path": f"{name}.jsonl", **subset} for name in ("text", "code")},
        model={"size": "100k", "context": 64},
        mixture={"shares": {"code": 0.5, "text": "rest"}, "tokens": LARGE // 8},
    )
    assert ladder.runs[-1].id == by_hand.runs[0].id
    assert {node.key for node in by_hand.nodes} <= {node.key for node in ladder.nodes}
    assert any(node.step.kind == "subset" for node in ladder.nodes) == bool(target)


def test_named_arms_keep_their_baselines_and_holds(plan):
    arms = [
        {"name": "plain"},
        {"name": "additive", "set": {"mixture.hold": "text"}, "vary": SHARES},
        {"name": "control", "like": "additive", "baseline": "additive"}
        | {"set": {"mixture.replace": {"code": "text"}}},
    ]
    found = plan(arms=arms)
    baselines = by_arm(found, "baseline")
    assert baselines["control code=0.5 size=100k"] == "additive code=0.5 size=100k"
    assert baselines["additive code=0 size=100k"] == "plain size=100k"
    held = by_arm(found, "tokens")["additive code=0.5 size=100k"]
    assert held == {"text": LARGE / 8, "code": LARGE / 8}


def test_arms_with_other_parameters_get_equal_tokens_unless_flops_are_matched(plan):
    wider = [{"name": "usual"}, {"name": "wide", "set": {"model.ffn": 512}}]
    assert totals(plan(arms=wider)) == [SMALL / 8] * 2 + [LARGE / 8] * 2
    flops = list(by_arm(plan(arms=wider, match="flops"), "flops").values())
    assert flops[1::2] == pytest.approx(flops[::2], rel=0.15)
    assert flops[2] > 8 * flops[0]


def test_a_cache_matches_the_arm_of_its_own_size(plan):
    cache = {"kind": "snapkv", "match": "gist"}
    arms = [
        {"name": "gist", "set": {"model.attention": {"kind": "gist", "window": 8}}},
        {"name": "evicted", "set": {"evals.needle.cache": cache}},
    ]
    runs = plan(arms=arms, evals=["needle"], model={"context": 256}).runs
    for gist, evicted in (runs[:2], runs[2:]):
        assert evicted.evals["needle/*"].inputs["matched"] is gist.evals["needle/*"]


def test_each_size_is_tuned_by_itself(plan):
    planned = plan(vary=SHARES, tune={"train.lr": [0.01, 0.02]})
    assert (len(planned.study.tuned), len(planned.runs)) == (4, 8)
    assert planned.runs[-1].arm.name == "code=0.5 size=100k lr=0.02 (trial)"
    assert by_arm(planned.at_most(), "baseline")["code=0.5 size=100k"] == "code=0 size=100k"


def test_a_scale_adds_changes_or_removes_the_ladder(plan):
    mixture = {"shares": {"text": 1}, "tokens": 512}
    scales = {"one": {"ladder": None}, "more": {"ladder.sizes": ["25k"]}}
    assert totals(plan("one", mixture=mixture, scales=scales)) == [512]
    assert totals(plan("more", mixture=mixture, scales=scales)) == [SMALL / 8]
    added = plan("up", mixture=mixture, ladder=None, scales={"up": {"ladder": LADDER}})
    assert totals(added) == [SMALL / 8, LARGE / 8]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"layers": 2}}, "model.layers: it would give every size"),
        ({"vary": {"model.width": [32, 64]}}, "model.width: it would give every size"),
        ({"model": {"from": "some/model"}}, "model.from: a published model has one size"),
        ({"phases": {"late": {"mixture": {"shares": {"text": 1}, "tokens": 512}}}}, "fixed budget"),
        ({"vary": {"model.size": ["25k", "tiny"]}}, "model.size: the `ladder` sets this"),
        ({"tune": {"mixture.tokens": [512, 1024]}}, "mixture.tokens: the `ladder` sets this"),
        ({"arms": [{"name": "a", "set": {"model": {"size": "3m"}}}]}, "the `ladder` sets this"),
        ({"scales": {"big": {"mixture.tokens": "1M"}}}, "every arm replaces this value"),
        ({"vary": {"ladder.sizes": [["25k"]]}}, "`ladder` cannot differ between arms"),
        ({"ladder": {"sizes": ["25k", "25K"]}}, "listed twice"),
        ({"ladder": {"sizes": ["huge"]}}, "unknown size 'huge'"),
        ({"ladder": LADDER | {"tokens_per_parameter": 0}}, "tokens_per_parameter"),
        ({"ladder": LADDER | {"target_tokens": 5000}}, "size=100k alone has 12.3k tokens"),
        ({"ladder": LADDER | {"target_tokens": "1M"}}, "lower the ladder's target_tokens"),
        ({"ladder": {"sizes": ["tiny"]}}, "lower the ladder's sizes or ratio"),
        ({"vary": SHARES, "seeds": 3000}, "makes 12,000 runs"),
        (
            {
                "ladder": LADDER | {"target_tokens": "20k"},
                "vary": {"sources.text.subset": [1, 0.5]},
            },
            "`target_tokens` sets each source's subset",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(plan, changes, message):
    with pytest.raises(InputError, match=message):
        plan(**changes)


def texts_of(plan, run):
    kept = run.last.chains["text"].tokens.inputs["documents"]
    return {each.id: each for each in iter_documents(shards_of(stored(plan, kept)))}


def test_cut_sources_are_nested_and_have_the_targets_epochs(plan):
    mixture, target = {"shares": {"text": 1}}, 60_000
    ladder = plan(mixture=mixture, ladder=LADDER | {"target_tokens": target}).only_data()
    do_steps(ladder)
    ladder = plan(mixture=mixture, ladder=LADDER | {"target_tokens": target})
    whole = plan(ladder=None, mixture=mixture | {"tokens": target})
    (wanted,) = by_arm(whole, "epochs").values()
    assert wanted["text"] > 2
    assert all(by_arm(ladder, "epochs_exact").values())
    assert list(by_arm(ladder, "epochs").values()) == [pytest.approx(wanted, rel=0.02)] * 2
    small, large = (texts_of(ladder, run) for run in ladder.runs)
    assert 1 < len(small) < len(large)
    assert all(large[name].text.startswith(each.text) for name, each in small.items())
    assert {run.basis("bpb/text") for run in (*ladder.runs, *whole.runs)} == {
        whole.runs[0].basis("bpb/text")
    }


def test_a_subset_keeps_repositories_together_across_shards(plan, tmp_path):
    records = ({"text": f"file {n} " * 20, "repo": f"r{n % 40}"} for n in range(400))
    (tmp_path / "repos.jsonl").write_text("\n".join(map(json.dumps, records)))
    source = {"path": "repos.jsonl", "repository": "repo", "subset": 0.25, "shard_bytes": 10_000}
    study = {"sources": {"text": source}, "mixture": {"shares": {"text": 1}, "tokens": 512}}
    do_steps(plan(ladder=None, **study).only_data())
    found = plan(ladder=None, **study)
    kept, chain = texts_of(found, found.runs[0]).values(), found.runs[0].last.chains["text"]
    assert len(shards_of(stored(found, chain.cleaned))) > 1
    whole = found.artifacts[chain.cleaned.key].facts["bytes"]
    assert sum(len(each.text) for each in kept) == pytest.approx(whole / 4, abs=1)
    assert len({each.repository for each in kept}) == -(-len(kept) // 10)


def test_a_subset_that_nothing_trains_on_is_refused(plan):
    sources = {"text": "text.jsonl", "code": {"path": "code.jsonl", "subset": 0.5}}
    with pytest.raises(InputError, match=r"sources\.code\.subset: this has no effect"):
        plan(sources=sources, mixture={"shares": {"text": 1}})
