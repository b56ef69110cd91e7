"""The shipped studies of code in pretraining, planned with nothing downloaded."""

import pytest

import mixlab
from tests.commands import as_json


def arms_of(study):
    planned = as_json("plan", study, "--scale", "paper", services={"HF_HUB_OFFLINE": "1"})
    return {run["arm_name"]: run for run in planned["runs"]}


def test_code_share_has_the_papers_token_counts():
    arms, batch = arms_of("code-share"), 400 * 1024
    totals = {name: sum(run["tokens"].values()) for name, run in arms.items()}
    competitive = [total for name, total in totals.items() if name.startswith("competitive")]
    assert competitive == pytest.approx([132e9] * 10, abs=batch)
    assert (
        totals["additive code=0.2"] == totals["control code=0.2"] == pytest.approx(165e9, abs=batch)
    )
    assert arms["additive code=0.2"]["tokens"]["code"] == pytest.approx(33e9, abs=batch)
    assert arms["control code=0.2"]["tokens"]["code"] == 0
    assert arms["control code=0.2"]["parameters"] == pytest.approx(374e6, rel=0.01)


def test_code_phases_has_the_papers_token_counts():
    arms, batch = arms_of("code-phases"), 512 * 8192
    assert arms["proportion code=0.25"]["tokens"]["code"] == pytest.approx(50e9, abs=batch)
    expected = [
        {"text": 100e9, "code": 100e9},
        {"text": 180e9, "code": 20e9},
        {"text": 32e9, "code": 4e9, "synthetic": 4e9},
    ]
    for phase, tokens in zip(arms["cooldown-with-code"]["phases"], expected, strict=True):
        assert phase["tokens"] == pytest.approx(tokens, abs=batch)


def test_the_default_scales_share_their_trainings_and_cool_down_to_the_papers_rate():
    share, phases = mixlab.plan("code-share"), mixlab.plan("code-phases")
    counts = [sum(node.step.kind == "train" for node in plan.nodes) for plan in (share, phases)]
    assert counts == [6 * 3, 13 * 3]
    last = next(run for run in phases.runs if run.arm.name == "cooldown").last.step
    assert last.recipe.lr_at(last.steps - 1, last.steps, last.before.rate) == pytest.approx(1e-6)
