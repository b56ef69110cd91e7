"""A ladder's effects hold, fade or turn only where a test shows it, and are worth some compute."""

import math
from collections import Counter

import numpy as np
import pytest

from mixlab.analysis.comparison import compare_arms
from mixlab.analysis.estimates import DIVERGED, Score
from mixlab.analysis.findings import write_findings
from mixlab.analysis.scaling.trends import LadderArm, find_trends
from mixlab.analysis.verdicts import Analysis

FLOPS = {"xs": 1e10, "s": 1e11, "m": 1e12, "l": 1e13}


def ladder(effects, noise=0.001, seeds=3, *, draw=None, cost=1, gain=0.3, higher=False, **more):
    """Compare two arms, of which the baseline's score falls by `gain` for each tenfold compute."""
    draw, scores, arms = draw or np.random.default_rng(0), {}, {}
    for rung, ((size, flops), effect) in enumerate(zip(FLOPS.items(), effects, strict=True)):
        for variant, shift, factor in (("base", 0, 1), ("new", effect, cost)):
            values = draw.normal(3 - gain * rung + shift, noise, seeds).tolist()
            scores[f"{variant} {size}"] = {n: {"loss": Score(v)} for n, v in enumerate(values)}
            arms[f"{variant} {size}"] = LadderArm(variant, size, 20, flops * factor)
    if lost := more.pop("lost", None):
        scores[lost][0]["loss"] = Score(math.nan, lost=DIVERGED)
    baselines = {f"new {size}": f"base {size}" for size in FLOPS}
    found = compare_arms(scores, baselines, [], {}, Analysis(**more))
    found.trends = find_trends(scores, found.effects, arms, {"loss": higher})
    found.findings = write_findings(found, ["loss"])
    return found


@pytest.mark.parametrize(
    ("effects", "trend", "grows"),
    [
        ([-0.1, -0.1, -0.1, -0.1], "holds", False),
        ([0.1, 0.1, 0.095, 0.09], "holds", False),
        ([0.05, 0.1, 0.15, 0.2], "holds", True),
        ([0, 0, 0, -0.1], "holds", True),
        ([0.1, 0.09, 0.075, 0.06], "fades", False),
        ([-0.1, -0.05, 0, 0], "fades", False),
        ([0, 0.1, 0.05, 0], "fades", False),
        ([0.1, 0.03, -0.03, -0.1], "turns", False),
        ([0.05, 0.2, 0.1, 0.05], "cannot tell", False),
        ([0, 0, 0, 0], "cannot tell", False),
    ],
)
def test_the_trend_is_named(effects, trend, grows):
    found = ladder(effects)
    assert [(each.trend, each.grows) for each in found.trends] == [(trend, grows)]
    claim = "cannot tell whether" if trend == "cannot tell" else f"the effect on loss {trend} as"
    assert found.findings[0].startswith("new, against base: ")
    assert claim in found.findings[0]


def test_an_effect_within_its_margin_at_every_size_holds():
    found = ladder([0] * 4, within={"loss": 0.05})
    assert found.trends[0].trend == "holds"
    assert "stays within its margin" in found.findings[0]


@pytest.mark.parametrize(
    ("effects", "wrong"),
    [
        ([0] * 4, {"holds", "fades", "turns"}),
        ([0.1] * 4, {"fades", "turns"}),  # Some sizes get a verdict and some do not.
        ([0.2, 0.15, 0.12, 0.1], {"holds", "turns"}),
    ],
)
@pytest.mark.parametrize("tables", [60, pytest.param(2000, marks=pytest.mark.long)])
def test_noise_rarely_makes_a_trend(effects, wrong, tables):
    draw = np.random.default_rng(0)
    counts = Counter(ladder(effects, 0.015, draw=draw).trends[0].trend for _ in range(tables))
    assert sum(counts[trend] for trend in wrong) <= 0.05 * tables


def test_one_seed_or_a_lost_run_gives_no_trend():
    assert ladder([0.1, 0.03, -0.03, -0.1], seeds=1).trends[0].trend == "cannot tell"
    found = ladder([0.1] * 4, lost="new m")
    assert (found.trends[0].trend, found.trends[0].withheld_because) == ("cannot tell", DIVERGED)
    assert found.trends[0].rungs[2].compute_multiple is None
    assert not any("holds" in finding for finding in found.findings)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_effect_is_a_multiple_of_the_baselines_compute(sign):
    """The arm gains what twice the compute would, for a loss and for an accuracy."""
    options = {"gain": 0.3 * sign, "higher": sign < 0, "noise": 1e-4}
    effects = [-0.3 * sign * math.log10(2)] * 4
    rungs = ladder(effects, **options).trends[0].rungs
    assert [rung.compute_multiple for rung in rungs] == pytest.approx([2] * 4, rel=0.01)
    assert all(rung.multiple_low < rung.compute_multiple < rung.multiple_high for rung in rungs)
    assert [rung.extrapolated for rung in rungs] == [False, False, False, True]
    costly = ladder(effects, cost=4, **options).trends[0].rungs
    assert [rung.compute_multiple for rung in costly] == pytest.approx([0.5] * 4, rel=0.01)


def test_no_multiple_is_read_off_a_flat_curve_or_far_beyond_it():
    flat, far = (ladder(*each).trends[0].rungs for each in [([-0.1] * 4, 0.5), ([-0.45] * 4,)])
    assert [rung.compute_multiple for rung in flat] == [None] * 4
    assert [rung.compute_multiple is None for rung in far] == [False, False, False, True]
