from pathlib import Path

import pytest
import torch
import transformers

import mixlab
from benchmarks.harness import install_peer
from mixlab.exchange.export import export_model
from mixlab.lineage.recorder import StudyRecorder
from mixlab.lineage.trained_runs import read_batch
from mixlab.report.finalize import StudyEnding, finalize_study, write_report
from mixlab.steps.models import train as train_step
from tests.examples import TWO_PERCENT, do_steps, recorded, write_study

TOKENS = torch.arange(60, 100)[None]


def on(source, **settings):
    return {"mixture": {"shares": {source: 1}, "tokens": 2048}, **settings}


def branches(merge="bam", **changes):
    joint = on("text", merge=merge) | {"from": ["text", "code"]}
    return {"text": on("text"), "code": on("code"), "joint": joint} | changes


def test_a_merge_trains_its_branches_once_and_reports_routing_and_cost(tmp_path):
    merges = ["average", {"kind": "btx", "top": 1}, {"kind": "bam", "kv": "shared"}]
    plan = recorded(write_study(tmp_path, phases=branches(), vary={"phases.joint.merge": merges}))
    assert sum(node.step.kind == "train" for node in plan.nodes) == 3 + len(merges)
    found = write_report(record := StudyRecorder(plan), finalize_study(record, StudyEnding()))
    assert [sorted(run.metrics) for run in found.runs] == [["bpb/code", "bpb/text"]] * 3
    assert {sum(run.tokens.values()) for run in found.runs} == {4096 + 3 * 2048}
    assert {"parameters", "active parameters"} <= {each.what for each in found.confounds}
    assert Path(found.report).read_text().count("layer 0 FFN") == 4
    run = found.runs[2].id
    seen = [
        read_batch(run, 24, "joint"),
        *(read_batch(run, step, "text") for step in range(16, 24)),
    ]
    first, *earlier = ([str(row["documents"]) for row in batch["sequences"]] for batch in seen)
    assert set(first).isdisjoint(row for batch in earlier for row in batch)
    model, tokenizer = mixlab.load_model(run)
    assert not export_model(model, tokenizer, tmp_path / "out")
    assert torch.equal(mixlab.load_model(tmp_path / "out")[0].logits(TOKENS), model.logits(TOKENS))


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        (
            branches(code=on("code", model={"attention": "gist"})),
            "'text' and 'code' differ in attention",
        ),
        (branches(code=on("code", model={"rope_base": 500})), "rope_base: 10000.0 against 500"),
        (
            branches(code=on("code", model={"width": 64})),
            "width: a phase keeps its parent's weights",
        ),
        (branches(code=on("code", tokenizer="bpe")), "tokenizer: unknown key"),
        (branches(code=on("code", adapter="lora")), "differ in adapter"),
        (branches(None), "Give both, or neither"),
        (branches({"kind": "btx", "top": 3}), "only 2 experts"),
        (branches({"kind": "btx", "kv": "shared"}), "no effect on `btx`"),
        (
            {"a": on("text", adapter="lora", model={"attention": "gist"})},
            "cannot learn the embeddings",
        ),
        (
            {"a": on("text", adapter="lora"), "b": on("text", adapter="ia3") | {"from": "a"}},
            "another adapter",
        ),
    ],
)
def test_the_plan_refuses_and_names_the_difference(tmp_path, phases, message):
    with pytest.raises(mixlab.InputError, match=message):
        mixlab.plan(write_study(tmp_path, phases=phases))


@pytest.mark.parametrize("kind", ["lora", "mov"])
def test_only_the_adapter_learns_and_is_stored(tmp_path, kind):
    (tmp_path / "t").mkdir()
    for split, pair in {"train": "a\tb", "test": "c\td"}.items():
        (tmp_path / "t" / f"{split}.tsv").write_text(pair)
    phases = {
        "a": on("code", adapter=kind, train={"optimizer": "muon"}),
        "b": on("code") | {"from": "a"},
    }
    evals = ["bpb", {"task": "t", "finetune": {"steps": 2}}]
    plan = recorded(write_study(tmp_path, phases=phases, evals=evals))
    (run,) = plan.runs
    base, first, last = (
        mixlab.load_model(run.id, phase=name)[0].state_dict() for name in run.phases
    )
    assert all(torch.equal(last[name], weight) for name, weight in base.items())
    assert not any(torch.equal(last[name], first[name]) for name in last.keys() - base.keys())
    for node in run.trainings[1:]:
        files = {Path(name).name for name in plan.artifacts[node.key].files}
        assert ("adapter.safetensors" in files, "model.safetensors" in files) == (True, False)


def test_a_fine_tune_can_learn_an_adapter(tmp_path):
    (tmp_path / "t").mkdir()
    for split, pairs in {"train": "a\tthe\nb\tthe", "test": "c\tthe"}.items():
        (tmp_path / "t" / f"{split}.tsv").write_text(pairs)
    evals = [{"task": "t", "finetune": {"steps": 1, "lr": 0.02, "batch": 2, "adapter": "molora"}}]
    vary = {"evals.t.finetune.steps": [1, 40]}
    recorded(write_study(tmp_path, sources=TWO_PERCENT, evals=evals, vary=vary))
    before, after = (run.metrics["t/test/likelihood"] for run in mixlab.results("small").runs)
    assert after > 1.2 * before


def test_a_resumed_adapter_still_has_its_base(tmp_path, monkeypatch):
    study = write_study(
        tmp_path, phases={"a": on("code", adapter="lora")}, compute={"checkpoint_every": 2}
    )
    expected = mixlab.load_model(recorded(study).runs[0].id)[0].logits(TOKENS)
    monkeypatch.setenv("MIXLAB_HOME", str(tmp_path / "other"))

    def stop(_, run):
        if run.saved_steps > 16:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train_step._Progress, "__call__", stop)
        with pytest.raises(KeyboardInterrupt):
            do_steps(study)
    (run,) = recorded(study).runs
    assert mixlab.results("small").runs[0].resumed_from > 16
    assert torch.equal(mixlab.load_model(run.id)[0].logits(TOKENS), expected)


@pytest.mark.long
def test_peft_loads_an_exported_lora(tmp_path):
    for requirement in ("peft", "accelerate"):
        install_peer(requirement, "--no-deps")
    from peft import PeftModel

    phases = {"a": on("code", adapter={"kind": "lora", "rank": 2, "alpha": 8}, train={"lr": 0.02})}
    model, tokenizer = mixlab.load_model(recorded(write_study(tmp_path, phases=phases)).runs[0].id)
    assert export_model(model, tokenizer, tmp_path / "out")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "base")
    assert not torch.allclose(base(TOKENS).logits, model.logits(TOKENS), atol=1e-2)
    theirs = PeftModel.from_pretrained(base, tmp_path / "out")
    torch.testing.assert_close(theirs(TOKENS).logits, model.logits(TOKENS), atol=1e-4, rtol=1e-4)
    assert torch.equal(mixlab.load_model(tmp_path / "out")[0].logits(TOKENS), model.logits(TOKENS))


def test_upcycle_compares_at_equal_tokens_and_trains_trunk_and_branches_once():
    plan = mixlab.plan("upcycle")
    assert len({tuple(run.tokens.items()) for run in plan.runs}) == 1
    assert sum(node.step.kind == "train" for node in plan.nodes) == 3 * (1 + 2 + 1 + 5)
