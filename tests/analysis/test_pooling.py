"""The pooled noise is that of a two-way analysis of variance, over arms trained apart."""

import math

import numpy as np
import pytest
from scipy import stats

from mixlab.analysis.comparison import compare_arms
from mixlab.analysis.estimates import DIVERGED, FAILED, UNFINISHED, Score
from mixlab.analysis.verdicts import Analysis
from tests.analysis.test_verdicts import from_array, grid, table
from tests.commands import as_json, command

POOLED = Analysis(variance="pooled")


def noisy(arms, seeds=3, seed=0):
    draw = np.random.default_rng(seed)
    return draw.normal(size=(arms, seeds)) + 3 * draw.normal(size=seeds)


def as_scores(values, **fields):
    """values: [arms, seeds]. Each of `fields` is a function of the arm and the seed."""
    return {
        str(arm): {
            seed: {"m": Score(value, **{name: of(arm, seed) for name, of in fields.items()})}
            for seed, value in enumerate(row)
        }
        for arm, row in enumerate(np.asarray(values).tolist())
    }


def effects(values, baselines=None, analysis=POOLED, **fields):
    baselines = baselines or {str(arm): "0" for arm in range(1, len(values))}
    return compare_arms(as_scores(values, **fields), baselines, [], {}, analysis).effects


def least_squares(values):
    """Return the residual deviation and degrees of freedom of a fit of arms and seeds."""
    arms, seeds = np.nonzero(np.isfinite(values))
    design = np.hstack([np.eye(len(values))[arms], np.eye(values.shape[1])[seeds]])
    fitted, _, rank, _ = np.linalg.lstsq(design, values[arms, seeds])
    freedom = len(arms) - rank
    return np.linalg.norm(values[arms, seeds] - design @ fitted) / math.sqrt(freedom), freedom


def assert_pooled_over(values, effect):
    deviation, freedom = least_squares(values)
    error = deviation * math.sqrt(2 / effect.pairs)
    assert (effect.pooled, effect.degrees_of_freedom) == (True, freedom)
    expected = stats.t.interval(0.95, freedom, effect.difference, error)
    assert (effect.low, effect.high) == pytest.approx(expected)
    assert effect.p_value == pytest.approx(2 * stats.t.sf(abs(effect.difference) / error, freedom))


@pytest.mark.parametrize(
    ("arms", "seeds", "missing"),
    [(4, 3, []), (3, 7, []), (5, 3, [(2, 1)]), (3, 6, [(0, 0), (1, 5), (2, 5), (2, 3)])],
)
def test_the_pooled_interval_is_that_of_least_squares(arms, seeds, missing):
    values = noisy(arms, seeds)
    for cell in missing:
        values[cell] = math.nan
    for effect, paired in zip(effects(values), effects(values, analysis=None), strict=True):
        assert_pooled_over(values, effect)
        assert (effect.difference, paired.pooled) == (paired.difference, False)


def test_slopes_and_interactions_have_the_errors_of_least_squares():
    points = grid(code=(0, 1), attention="fg")
    found = from_array((values := noisy(4))[..., None], points, analysis=POOLED)
    code, gist = np.repeat([[-0.5, -0.5, 0.5, 0.5], [-0.5, 0.5, -0.5, 0.5]], 3, axis=1)
    design = np.column_stack([code, gist, code * gist, np.tile(np.eye(3), (4, 1))])
    fitted, (squares,), *_ = np.linalg.lstsq(design, values.ravel())
    errors = np.sqrt(squares / 6 * np.diag(np.linalg.inv(design.T @ design)))
    for estimate, term in zip([*found.grid, *found.slopes], [0, 1, 2, 0], strict=True):
        expected = stats.t.interval(0.95, 6, fitted[term], errors[term])
        assert (estimate.low, estimate.high) == pytest.approx(expected)


def null_tables(spreads, count):
    draw = np.random.default_rng(0)
    values = draw.normal(size=(4, 3, count)) * np.array(spreads)[:, None, None]
    return values + draw.normal(size=(3, count))


def test_pooled_intervals_of_null_tables_cover_zero_and_are_narrower():
    values, points = null_tables([1] * 4, 1000), grid(arm="abcd")
    pooled, paired = (from_array(values, points, analysis=each) for each in (POOLED, None))
    covered = np.mean([effect.low <= 0 <= effect.high for effect in pooled.effects])
    ours, theirs = (sum(e.high - e.low for e in found.effects) for found in (pooled, paired))
    wrong = len({e.metric for e in pooled.effects if e.verdict != "cannot tell"}) / 1000
    warned = np.mean([each.unequal_spreads for each in pooled.sensitivity])
    print(f"covered {covered:.4f}, narrower {1 - ours / theirs:.4f}, {wrong=}, {warned=}")
    assert 0.93 <= covered <= 0.97
    assert ours <= 0.7 * theirs
    assert max(wrong, warned) <= 0.06


@pytest.mark.parametrize("spreads", [(1, 1, 1, 20), (20, 1, 1, 1), (1, 1, 30, 30), (50, 50, 1, 1)])
def test_most_tables_with_very_unequal_spreads_are_flagged(spreads):
    found = from_array(null_tables(spreads, 100), grid(arm="abcd"), analysis=POOLED)
    assert np.mean([each.unequal_spreads for each in found.sensitivity]) >= 0.75


def test_accuracies_that_tie_by_chance_are_not_unequal_spreads():
    values = [[50, 50, 50], [52, 52, 52], [49, 52, 50], [53, 50, 51]]
    scores = as_scores(values, step=lambda *_: 1, error=lambda *_: 5)
    found = compare_arms(scores, dict.fromkeys("123", "0"), [], {}, POOLED)
    assert (found.effects[0].pooled, found.sensitivity[0].unequal_spreads) == (True, False)


def test_the_command_pools_only_when_asked_and_warns_of_unequal_spreads(tmp_path):
    values = noisy(4) * 0.01
    (path := tmp_path / "t.csv").write_text(table("loss", **dict(zip("abcd", values, strict=True))))
    assert not any(effect["pooled"] for effect in as_json("compare", path)["effects"])
    found = as_json("compare", path, "--pooled")
    assert [effect["degrees_of_freedom"] for effect in found["effects"]] == [6] * 3
    assert (found["analysis"]["variance"], found["notes"]) == ("pooled", [])

    values[3] += [-1, 0, 1]
    path.write_text(table("loss", **dict(zip("abcd", values, strict=True))))
    assert "look unequal on loss" in command("compare", path, "--pooled")[0]
    assert as_json("compare", path)["notes"] == []


def test_noise_is_pooled_only_over_arms_that_baselines_connect():
    values = np.vstack([noisy(4), 100 * noisy(3, seed=1), noisy(2, seed=2)])
    baselines = {"1": "0", "3": "2", "2": "0", "5": "4", "6": "4", "8": "7"}
    *pooled, alone = effects(values, baselines)
    for effect in pooled:
        assert_pooled_over(values[:4] if int(effect.arm) < 4 else values[4:7], effect)
    assert alone == effects(values, baselines, analysis=None)[-1]


def test_an_arm_that_was_scored_on_other_text_is_not_pooled():
    values = noisy(4)
    for effect in effects(values, basis=lambda arm, _: arm == 3)[:2]:
        assert_pooled_over(values[:3], effect)


def test_arms_with_identical_scores_count_once():
    values = noisy(3)
    *others, copy = effects(values[[0, 1, 2, 2, 0]])
    for effect in others:
        assert_pooled_over(values, effect)
    assert (copy.low, copy.high, copy.pooled) == (0, 0, False)


@pytest.mark.parametrize(
    "trainings",
    [
        ["a", "b", "c", "a", "b"],  # Two models are evaluated again in another way.
        ["av", "bw", "cx", "ay", "bz"],  # Two trunks have a second branch.
        ["ta", "tb", "tc", "ta", "tb"],  # A trunk that all arms share is part of the seed.
    ],
)
def test_of_arms_that_share_training_only_the_first_is_pooled(trainings):
    values = noisy(3)
    values = np.vstack([values, values[:2] + noisy(2, seed=1) * 1e-3])

    def keys(arm, seed):
        return frozenset({"a published model", *(f"{step}{seed}" for step in trainings[arm])})

    found = effects(values, trainings=keys)
    for effect in found[:2]:
        assert_pooled_over(values[:3], effect)
    for effect, paired in zip(found[2:], effects(values, analysis=None)[2:], strict=True):
        assert (effect.pooled, effect.low, effect.high) == (False, paired.low, paired.high)


def test_an_arm_that_no_seed_changes_is_not_pooled():
    values = np.vstack([noisy(3), [1, 1, 1]])
    *others, fixed = effects(values, origin=lambda arm, seed: f"{arm} {seed * (arm < 3)}")
    assert_pooled_over(values[:3], others[0])
    assert not fixed.pooled


@pytest.mark.parametrize("reason", [DIVERGED, FAILED, UNFINISHED])
def test_an_arm_that_lost_a_run_leaves_the_pool_and_an_unfinished_one_holds_it_up(reason):
    values = noisy(4) + np.array([0, 50, 50, 50])[:, None]
    values[3, 1] = math.nan
    *others, lost = effects(values, lost=lambda *cell: reason if cell == (3, 1) else None)
    assert (lost.verdict, lost.withheld_because, lost.verdict_low) == ("cannot tell", reason, None)
    for effect in others:
        if reason == UNFINISHED:
            assert (effect.verdict, effect.withheld_because) == ("cannot tell", UNFINISHED)
        else:
            assert effect.verdict == "higher"
            assert_pooled_over(values[:3], effect)


def test_one_seed_and_seeds_that_all_tie_give_no_pooled_verdict():
    assert {(effect.low, effect.verdict) for effect in effects(noisy(4, 1))} == {
        (None, "cannot tell")
    }
    tied = effects(np.add.outer([0, 0.1, 0.2], [2.3, 2.7, 3.1]))
    assert [effect.withheld_because for effect in tied] == ["the seeds tie"] * 2
