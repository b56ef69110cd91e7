import math
import statistics

import numpy as np
import pytest

import mixlab
from mixlab import InputError
from mixlab.study.random_sweep import Range
from tests.examples import write_study

VARY = {
    "train.lr": {"low": 1e-4, "high": 1e-2, "log": True},
    "mixture.shares.code": {"low": 0.1, "high": 0.9},
    "model.layers": {"low": 1, "high": 3, "whole": True},
    "model.attention": ["full", "gist"],
}


def drawn(folder, **random):
    return [
        arm.values for arm in mixlab.load(write_study(folder, random={"vary": VARY} | random)).arms
    ]


def test_draws_cover_their_ranges_evenly(tmp_path):
    points = drawn(tmp_path, draws=400)
    rates, shares, layers, kinds = ([point[path] for point in points] for path in VARY)
    assert 1e-4 <= min(rates) < max(rates) <= 1e-2
    assert statistics.fmean(map(math.log10, rates)) == pytest.approx(-3, abs=0.1)
    assert statistics.fmean(shares) == pytest.approx(0.5, abs=0.04)
    assert all(105 < layers.count(n) < 160 for n in (1, 2, 3))
    assert 170 < kinds.count("gist") < 230


def test_draws_are_fixed_by_their_seed_and_more_keep_the_earlier_ones(tmp_path):
    three = drawn(tmp_path, draws=3)
    assert list(three[0].values()) == [0.000458, 0.108, 1, "gist"]
    assert drawn(tmp_path, draws=5)[:3] == three != drawn(tmp_path, draws=3, seed=1)
    assert drawn(tmp_path, draws=3, vary=dict(reversed(VARY.items()))) == three


def test_each_draw_is_crossed_with_the_grid_and_the_seeds(tmp_path):
    random = {"draws": 3, "vary": {"train.lr": VARY["train.lr"]}}
    plan = mixlab.plan(write_study(tmp_path, random=random, vary={"model.layers": [1, 2]}, seeds=2))
    assert len({run.id for run in plan.runs}) == 12
    assert {run.arm.baseline for run in plan.runs} == {None, plan.runs[0].arm.name}


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"model.attention": ["full", "gist"]}, "random.draws: only 2 distinct"),
        ({"train.lr": {"low": 0, "high": 1, "log": True}}, "train.lr.low: with `log`"),
        ({"train.lr": {"low": 2, "high": 1}}, "`low` that is below"),
        ({"train.rl": {"low": 1, "high": 2}}, "Did you mean 'lr'"),
        ({"seeds": [1, 2, 3]}, "cannot differ between arms"),
        ({"model.layers": {"low": 1, "high": 9}}, "not a whole number"),
    ],
)
def test_a_wrong_draw_is_named(tmp_path, vary, message):
    with pytest.raises(InputError, match=message):
        drawn(tmp_path, draws=3, vary=vary)


def test_mixtures_are_drawn_from_a_dirichlet():
    drawn = Range(dirichlet={"a": 0.5, "b": 1.5, "c": 3})
    shares = np.array([[*drawn.draw(0, "path", n).values()] for n in range(1500)])
    assert shares.sum(1) == pytest.approx(1)
    means = np.array([0.1, 0.3, 0.6])
    assert shares.mean(0) == pytest.approx(means, abs=0.015)
    assert shares.var(0) == pytest.approx(means * (1 - means) / 6, rel=0.15)
