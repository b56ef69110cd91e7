import itertools
import json
import math
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from mixlab import MixlabError
from mixlab.data.batches import Drawn
from mixlab.data.packing import Segment
from mixlab.train import state
from mixlab.train.checkpoints import Checkpoints
from mixlab.train.learner import Learner
from mixlab.train.optimizers import OPTIMIZERS
from mixlab.train.recipe import Recipe
from mixlab.train.strategy import Strategy
from tests.examples import EOS, architecture, lively_model, small_layouts, train_small
from tests.train.uneven import ONE_AND_NINE, gradients_of


class Stop(Exception):
    pass


def stop_once_saved(steps):
    def on_step(run):
        if run.saved_steps == steps:
            raise Stop

    return on_step


def untimed(curve):
    kept = ("step", "tokens", "lr", "grad_norm", "loss")
    return [{name: row[name] for name in row if name.split("/")[0] in kept} for row in curve]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.members)
def test_it_learns_and_logs_each_source(tmp_path, optimizer):
    curve = train_small(tmp_path, steps=60, lr=0.02, optimizer=optimizer).curve
    assert curve[0]["loss"] == pytest.approx(math.log(32), abs=0.05)
    assert max(curve[-1]["loss/0"], curve[-1]["loss/1"]) < 1.2
    assert [row["tokens"] for row in curve[:2]] == [128, 256]
    assert all(row["grad_norm"] > 0 for row in curve)


def test_the_rate_warms_up_and_ends_at_the_final_one():
    rates = [Recipe(lr=1.0, final_lr=0.2, warmup=4).rate(step, 13) for step in range(13)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1.0, 1.0]
    assert (rates[8], rates[12]) == pytest.approx((0.6, 0.2))
    assert all(a > b for a, b in itertools.pairwise(rates[4:]))


@pytest.mark.parametrize("micro_batch", [1, 2])
def test_fault_1_the_loss_is_a_mean_over_targets_not_micro_batches(micro_batch):
    loss, gradients, expected = gradients_of(ONE_AND_NINE, micro_batch)
    assert loss == pytest.approx(1.3, abs=1e-4)
    torch.testing.assert_close(gradients, expected)


def test_fault_21_padding_adds_no_loss():
    model, ids = lively_model(context=6), np.array([5, 6, EOS])
    learner = Learner(model, Recipe(), Strategy(1), bf16=False)
    prepared = learner.prepare([Drawn(0, [Segment(0, ids, 0, 3)])], sources=1, eos=EOS)
    total, (count,) = learner.accumulate(prepared).item(), prepared.counts
    logits = model.logits(torch.tensor([[EOS, 5, 6]]))[0]
    plain = torch.nn.functional.cross_entropy(logits, torch.from_numpy(ids), reduction="sum")
    assert (total, count) == (pytest.approx(plain.item()), 3)


def test_micro_batches_change_only_rounding(tmp_path):
    whole, parts = (train_small(tmp_path, str(n), micro_batch=n).curve for n in (4, 3))
    assert [row["loss"] for row in parts] == pytest.approx([row["loss"] for row in whole], abs=1e-5)


@pytest.mark.parametrize("layout", small_layouts(), ids=lambda layout: layout.kind)
@pytest.mark.parametrize("optimizer", OPTIMIZERS.members)
def test_fault_3_a_resumed_run_is_bit_identical(tmp_path, layout, optimizer):
    settings = {"model": architecture(layout), "steps": 30, "checkpoint_every": 5}
    settings["optimizer"] = optimizer
    straight = train_small(tmp_path, "straight", **settings)
    with pytest.raises(Stop):
        train_small(tmp_path, **settings, on_step=stop_once_saved(5))
    resumed = train_small(tmp_path, **settings)
    assert (straight.resumed_from, resumed.resumed_from) == (None, 5)
    assert untimed(resumed.curve) == untimed(straight.curve)
    weights = [run.checkpoint / "model.safetensors" for run in (straight, resumed)]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_fault_19_nan_at_the_last_step_is_divergence(tmp_path, monkeypatch):
    accumulate, calls = Learner.accumulate, itertools.count(1)

    def poisoned(self, batch):
        if next(calls) == 8:
            self.model.norm.weight.data[0] = math.nan
        return accumulate(self, batch)

    monkeypatch.setattr(Learner, "accumulate", poisoned)
    run = train_small(tmp_path, checkpoint_every=2)
    assert run.diverged == "the loss was nan at step 7"
    assert Checkpoints(tmp_path / "run").newest_whole() == (run.checkpoint, [])
    assert run.checkpoint.name == "step-000006"


@pytest.mark.parametrize("lr", [30, 1e30])
def test_a_run_that_blows_up_is_diverged_even_if_finite(tmp_path, lr):
    assert train_small(tmp_path, lr=lr, weight_decay=0).diverged


def flip_a_byte(checkpoint):
    data = bytearray((checkpoint / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (checkpoint / "model.safetensors").write_bytes(data)


DAMAGE = [
    flip_a_byte,
    lambda checkpoint: (checkpoint / "optimizer.safetensors").unlink(),
    lambda checkpoint: (checkpoint / "manifest.json").unlink(),
    lambda checkpoint: (checkpoint / "manifest.json").write_text('{"form'),
]


@pytest.mark.parametrize("damage", DAMAGE)
def test_fault_22_a_damaged_checkpoint_is_not_taken_for_none(tmp_path, damage):
    for name in ("one", "both"):
        with pytest.raises(Stop):
            train_small(tmp_path, name, checkpoint_every=2, on_step=stop_once_saved(4))
        damage(tmp_path / name / "step-000004")
    run = train_small(tmp_path, "one", checkpoint_every=2)
    assert run.resumed_from == 2
    assert run.notes == ["The checkpoint of step 4 is damaged, so training resumed from step 2."]
    assert untimed(run.curve) == untimed(train_small(tmp_path, "straight").curve)

    damage(tmp_path / "both" / "step-000002")
    before = files_in(tmp_path / "both")
    with pytest.raises(MixlabError, match="Every checkpoint"):
        train_small(tmp_path, "both", checkpoint_every=2)
    assert files_in(tmp_path / "both") == before


def losses(run):
    return [row["loss"] for row in run.curve]


@pytest.mark.parametrize(
    "compute",
    [
        {"activation_checkpointing": True},
        {"compile": True},
        pytest.param({"compile": True, "activation_checkpointing": True}, marks=pytest.mark.long),
    ],
    ids=" and ".join,
)
def test_recomputing_and_compiling_change_only_rounding(tmp_path, compute):
    model = architecture({"kind": "gist", "window": 8}, qk_norm=True)
    plain, other = (
        train_small(tmp_path, model=model),
        train_small(tmp_path, "b", model=model, **compute),
    )
    assert other.setup["recompute"] == ("activation_checkpointing" in compute)
    assert other.setup["compile"] == ("compile" in compute)
    assert losses(other) == pytest.approx(losses(plain), abs=1e-5)


def test_running_out_of_memory_halves_the_micro_batch_and_repeats_the_step(tmp_path, monkeypatch):
    expected, accumulate = losses(train_small(tmp_path, "roomy")), Learner.accumulate

    def cramped(self, prepared):
        summed = accumulate(self, prepared)  # leaves gradients behind, as a real failure would
        if len(prepared.passes[0].targets) > 1:
            raise torch.OutOfMemoryError
        return summed

    monkeypatch.setattr(Learner, "accumulate", cramped)
    run = train_small(tmp_path)
    assert (run.setup["micro_batch"], losses(run)) == (1, pytest.approx(expected, abs=1e-5))


def test_training_goes_on_while_a_checkpoint_of_the_earlier_state_is_written(tmp_path, monkeypatch):
    with pytest.raises(Stop):
        train_small(tmp_path, "plain", checkpoint_every=4, on_step=stop_once_saved(4))
    later, save_file = threading.Event(), state.save_file

    def slow_save(tensors, path):
        assert later.wait(60)
        save_file(tensors, path)

    monkeypatch.setattr(state, "save_file", slow_save)
    train_small(
        tmp_path, checkpoint_every=4, on_step=lambda run: len(run.curve) == 7 and later.set()
    )
    plain, slow = (tmp_path / run / "step-000004" / "model.safetensors" for run in ("plain", "run"))
    assert slow.read_bytes() == plain.read_bytes()


def test_a_checkpoint_that_cannot_be_written_leaves_the_last_one_whole(tmp_path, monkeypatch):
    with pytest.raises(Stop):
        train_small(tmp_path, checkpoint_every=4, on_step=stop_once_saved(4))
    monkeypatch.setattr(state, "save_file", lambda *_: Path("/dev/full").write_text("x"))
    with pytest.raises(MixlabError, match=r"step 8 could not be written.*No space left"):
        train_small(tmp_path, checkpoint_every=4)
    assert Checkpoints(tmp_path / "run").newest_whole() == (tmp_path / "run" / "step-000004", [])


@pytest.mark.parametrize(
    "settings",
    [
        *({"model": architecture(layout, layers=4)} for layout in small_layouts()),
        {"model": architecture(qk_norm=True, tie_embeddings=True), "optimizer": "muon"},
    ],
    ids=lambda settings: settings.get("optimizer") or settings["model"].attention.kind,
)
def test_the_reference_losses(tmp_path, request, settings):
    """If this fails on purpose, raise the version of the step or method and store the new ones."""
    stored = json.loads((Path(__file__).parent / "reference_losses.json").read_text())
    found = losses(train_small(tmp_path, steps=12, lr=0.01, **settings))
    assert found == pytest.approx(stored[request.node.callspec.id], abs=2e-5)


def test_bf16_follows_fp32(tmp_path):
    exact, rough = (train_small(tmp_path, p, precision=p) for p in ("auto", "bf16"))
    assert (exact.precision, rough.precision) == ("fp32", "bf16")
    assert 0 < abs(exact.curve[-1]["loss"] - rough.curve[-1]["loss"]) < 0.01
