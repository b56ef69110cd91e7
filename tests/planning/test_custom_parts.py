import shutil
from pathlib import Path

import pytest

import mixlab
from mixlab import InputError
from tests.examples import do_steps, write_study

TESTS = Path(__file__).parents[1]
MODEL = {"layers": 1, "width": 32, "heads": 2, "context": 64}
MIXTURE = {"shares": {"text": 1}, "tokens": 512}
QUIZ = {"name": "quiz", "task": "quiz.csv"}
BRANCHES = {"code": {"mixture": MIXTURE | {"shares": {"code": 1}}}}
TWO_WORKERS = {"workers": 2, "context_parallel": 2}


def plan(folder, model, **changes):
    for name in ("model/ideas.py", "conformance/faults.py"):
        shutil.copy(TESTS / name, folder)
    (folder / "quiz.csv").write_text("question,answer\nWho?,the people\nWhat?,the law\n")
    plugins = ["ideas.py", "faults.py"]
    return mixlab.plan(write_study(folder, plugins=plugins, model=MODEL | model, **changes))


def merged(kind):
    return BRANCHES | {"joint": {"from": ["main", "code"], "merge": kind, "mixture": MIXTURE}}


@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ({"block": "peeks"}, {}, "the block 'peeks' fails a check: it looks at later tokens"),
        ({"block": "leaks", "width": 1024}, {}, "leaks across packed documents"),
        ({"block": "broken"}, {}, r"faults.py, line \d+"),
        ({"feed_forward": "plain", "activation": "mish"}, {}, "`activation` has no effect"),
        ({"block": "bare", "qk_norm": True}, {}, "`qk_norm` has no effect"),
        ({"block": "bare"}, {"train": {"dropout": 0.1}}, "never calls `context.dropout`"),
        ({"block": "shift", "attention": "gist"}, {}, "adds tokens before a row's text"),
        ({"block": "shift"}, {"compute": TWO_WORKERS}, "reads other tokens by itself"),
        ({"block": "shift"}, {"evals": [QUIZ | {"cache": "snapkv"}]}, "needs a KV cache"),
        ({"feed_forward": "routed"}, {"evals": [{"quantize": "w8"}]}, "would miss `blocks.0.feed"),
        ({"self_attention": "gated"}, {"phases": merged("btx")}, "experts need mixlab's own"),
        (
            {"feed_forward": "plain"},
            {"evals": [{"task": {"kind": "influence", "path": "quiz.csv"}}]},
            "influence needs mixlab's own `feed_forward`",
        ),
        ({}, {"train": {"loss_terms": "centred"}}, "depends on the size of a micro-batch"),
        ({}, {"train": {"loss_terms": "size"}, "compute": TWO_WORKERS}, "takes whole rows"),
        (
            {},
            {"vary": {"train.loss_terms": ["none", "ahead"]}, "match": "flops"},
            "FLOPs of loss terms are not counted",
        ),
    ],
)
def test_the_plan_refuses_what_would_be_wrong_with_the_cause(tmp_path, model, changes, cause):
    with pytest.raises(InputError, match=cause):
        plan(tmp_path, model, **changes)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "merge", "cache", "bpb"),
    [
        ({"self_attention": "gated", "block": "shift"}, "average", None, 7.44),
        ({"norm": "tanh", "activation": "mish"}, "bam", {"kind": "snapkv", "entries": 4}, 8),
    ],
)
def test_custom_parts_go_through_merges_adapters_and_evaluations(
    tmp_path, model, merge, cache, bpb
):
    """Six steps take mixlab's own parts from 8 to 7.44 bits. `tanh` leaves the logits near zero."""
    phases = merged(merge) | {"tuned": {"from": "joint", "adapter": "lora", "mixture": MIXTURE}}
    evals = [{"max_bytes": 999, "quantize": "w8"}, QUIZ | {"cache": cache, "precision": "bf16"}]
    train = {"batch": 4, "loss_terms": "ahead"}
    do_steps(
        planned := plan(tmp_path, model, mixture=MIXTURE, phases=phases, evals=evals, train=train)
    )
    scores = {
        name: planned.artifacts[node.key].scores for name, node in planned.runs[0].evals.items()
    }
    assert scores["bpb/text"]["bpb"] == pytest.approx(bpb, abs=0.1)
    assert ("cache_bytes" in scores["quiz/*"]) == bool(cache)
