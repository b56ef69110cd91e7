import os
import shutil
import subprocess
import sys

import pytest

import mixlab
from mixlab import InputError
from mixlab.model.layouts.full import Full
from mixlab.steps.models.train import Train
from tests.examples import TWO_PERCENT, do_steps, write_jsonl, write_study

GOLDEN = ["f5a83a26f073c5dc", "067d75be6106c5c9"]
SHARES = {"mixture.shares.code": [0, 0.5]}


def ids(folder, **changes):
    return [run.id for run in mixlab.plan(write_study(folder, **changes)).runs]


def pending(study):
    return [node.label for node in mixlab.plan(study).pending]


@pytest.mark.parametrize(
    "changes",
    [
        {"name": "another"},
        {"compute": {"workers": 4, "checkpoint_every": 3}},
        {"sources": {"code": {"path": "./code.jsonl"}, "text": "text.jsonl"}},
        {"mixture": {"tokens": "4k", "shares": {"text": 0.5, "code": 0.5}, "max_epochs": 9}},
        {"train": {"lr": 1e-2, "batch": 4, "clip": 1}, "tokenizer": {"kind": "bytes"}},
        {
            "sources": {"z": "text.jsonl", "a": "code.jsonl"},
            "mixture": {"shares": {"a": "rest", "z": 0.5}, "tokens": 4096},
        },
    ],
)
def test_names_order_spelling_and_compute_stay_out_of_ids(tmp_path, changes):
    assert ids(tmp_path / "a", **changes) == ids(tmp_path / "b")


def test_fault_9_one_number_has_one_key(tmp_path):
    study, found = write_study(tmp_path), set()
    text = study.read_text()
    for spelling in ("1e-4", "0.0001", "1.0E-4"):
        study.write_text(text.replace("0.01", spelling))
        found.add(mixlab.plan(study).runs[0].id)
    assert len(found) == 1


def test_no_clipping_is_null_in_later_phases_too_and_never_the_number_0(tmp_path):
    phases = {"more": {"mixture": {"shares": {"text": 1}, "tokens": 512}, "train": {"lr": 0.001}}}
    plan = mixlab.plan(write_study(tmp_path, train={"batch": 4, "clip": None}, phases=phases))
    assert plan.runs[0].train.step.recipe.clip is None
    with pytest.raises(mixlab.InputError, match="write null"):
        mixlab.plan(write_study(tmp_path, train={"clip": 0}))


def test_every_setting_that_matters_changes_the_id(tmp_path):
    changes = {
        "train.lr": 0.02,
        "train.final_lr": 0,
        "train.clip": None,
        "train.precision": "bf16",
        "evals.bpb.precision": "bf16",
        "model.layers": 2,
        "model.context": 32,
        "model.attention": "gist",
        "model.tie_embeddings": True,
        "mixture.hold": "text",
        "mixture.tokens": 6000,
        "tokenizer": "bpe",
        "evals.bpb.max_bytes": 100,
        "sources.code.format": "text",
    }
    arms = [{"name": "base"}, *({"name": path, "set": {path: v}} for path, v in changes.items())]
    assert len(set(ids(tmp_path, arms=arms, seeds=2))) == 2 * len(arms)


def test_keys_are_the_same_in_every_release(tmp_path):
    assert ids(tmp_path, sources=TWO_PERCENT, vary={"model.attention": ["full", "gist"]}) == GOLDEN


@pytest.mark.parametrize("revised", [Train, Full])
def test_a_new_version_of_a_step_or_a_default_method_changes_the_id(tmp_path, monkeypatch, revised):
    before = ids(tmp_path)
    monkeypatch.setattr(revised, "version", revised.version + 1)
    assert ids(tmp_path) != before


def test_a_new_seed_adds_only_its_own_steps(tmp_path):
    do_steps(write_study(tmp_path, vary=SHARES, seeds=1))
    assert pending(tmp_path / "study.json") == []
    added = pending(write_study(tmp_path, vary=SHARES, seeds=2))
    assert len(added) == 6
    assert all(label.endswith("seed=1") for label in added)


def test_fault_15_one_edited_byte_rebuilds_just_what_depends_on_it(tmp_path):
    study, code = write_study(tmp_path, vary=SHARES), tmp_path / "code.jsonl"
    do_steps(study)
    stat = code.stat()
    code.write_bytes(code.read_bytes().replace(b"f(", b"g(", 1))
    os.utime(code, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert set(do_steps(study)) == {
        "read code",
        "tokenize code",
        "pack code concatenate",
        "train code=0.5 seed=0",
        "score bpb/text code=0.5 seed=0",
        "score bpb/code code=0.5 seed=0",
        "score bpb/code code=0 seed=0",
        "leaks held-out text",  # since the new code might copy the text that is scored
        "score bpb/text code=0 seed=0",
    }
    code.unlink()
    with pytest.raises(InputError, match=r"line \d+: sources.code: nothing is at"):
        mixlab.plan(study)


def test_a_source_edited_after_planning_is_not_stored_under_the_old_key(tmp_path):
    plan = mixlab.plan(write_study(tmp_path))
    write_jsonl(tmp_path / "text.jsonl", ["other", "text"])
    with pytest.raises(InputError, match="changed after the study was planned"):
        do_steps(plan)


def test_a_recomputed_model_does_not_inherit_scores_but_recomputed_data_keeps_its_model(
    tmp_path, home
):
    study = write_study(tmp_path, tokenizer={"kind": "bpe", "vocab_size": 280})
    do_steps(study)
    for kind in ("documents", "tokenizer", "tokenize"):
        shutil.rmtree(home / "artifacts" / kind)
    assert [label.split()[0] for label in do_steps(study)] == [
        *["read"] * 2,
        "tokenizer",
        *["tokenize"] * 2,
    ]
    shutil.rmtree(home / "artifacts" / "train")
    assert [label.split()[0] for label in do_steps(study)] == ["train", "score", "score"]


def test_the_plan_gives_tokens_epochs_and_cost(tmp_path):
    study = write_study(tmp_path, vary=SHARES)
    before = mixlab.plan(study).to_dict()
    assert [run["tokens"] for run in before["runs"]] == [
        {"text": 4096, "code": 0},
        {"text": 2048, "code": 2048},
    ]
    run = before["runs"][1]
    assert 0.6 < run["flops"] / (6 * run["parameters"] * 4096) < 1.2
    do_steps(study)
    after = mixlab.plan(study).to_dict()
    assert (run["cached"], after["runs"][1]["cached"]) == (False, True)
    assert after["runs"][1]["epochs"] == pytest.approx(run["epochs"], rel=0.05)
    total = sum(each["flops"] for each in before["runs"])
    assert (before["cost"]["flops_to_do"], after["cost"]["flops_to_do"]) == (total, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mixture": {"shares": {"code": 1}, "tokens": "1M"}}, "code: .* needs 1M tokens, but"),
        ({"vary": {"mixture.max_epochs": [2, 3]}}, "changes nothing in any run"),
        ({"vary": {"mixture.tokens": [4000, 4090]}}, "changes nothing in any run"),
        ({"vary": {"mixture.tokens": [8000, 8100]}}, "changes nothing in any run"),
        ({"arms": [{"name": "a"}, {"name": "b", "set": {"train.lr": 0.01}}]}, "changes nothing"),
        ({"sources": {"text": "text.jsonl", "code": "zero.jsonl"}}, "sources.code: .*is empty"),
        ({"sources": {"text": "text.jsonl", "code": "hollow"}}, "sources.code: .*is empty"),
        ({"sources": {"text": "builtin:pros", "code": "code.jsonl"}}, "mean 'builtin:prose'"),
    ],
)
def test_what_planning_refuses(tmp_path, changes, message):
    (tmp_path / "zero.jsonl").touch()
    (tmp_path / "hollow").mkdir()
    with pytest.raises(InputError, match=message):
        ids(tmp_path, **changes)


@pytest.mark.parametrize(
    ("program", "absent"),
    [
        (
            "from mixlab.cli.main import library; library.plan('quickstart').to_dict()",
            "torch ray prefect mlflow sqlalchemy pandas pyarrow scipy",
        ),
        (
            "import sys; sys.path.insert(0, 'benchmarks'); import attention, train",
            "ray prefect mlflow sqlalchemy yaml pyarrow psutil",
        ),
        ("from mixlab.kernels import span_attention", "pydantic ray prefect mlflow"),
    ],
)
def test_light_paths_import_nothing_heavy(program, absent):
    command = [sys.executable, "-P", "-c", f"{program}; import sys; print(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not set(absent.split()) & set(loaded)
