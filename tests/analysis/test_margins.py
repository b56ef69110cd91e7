"""The verdict `same`, the interval beside a verdict, and the effect that a design can find."""

import csv
import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from mixlab.analysis.comparison import compare_arms
from mixlab.analysis.estimates import DIVERGED, UNFINISHED, Score
from mixlab.analysis.findings import remarks, write_findings
from mixlab.analysis.verdicts import Analysis
from tests.analysis.test_compare import compared
from tests.analysis.test_pooling import effects, least_squares, noisy
from tests.analysis.test_verdicts import from_array, grid, table
from tests.commands import as_json, command


def within(margin, variance="paired", metrics=("m",)):
    return Analysis(variance=variance, within=dict.fromkeys(metrics, margin))


def test_same_takes_two_one_sided_tests_and_wins_over_a_sign():
    base, arm = np.array([[3, 5, 4, 9], [3.02, 5.03, 4.025, 9.035]])
    (effect,) = effects([base, arm], analysis=within(0.05))
    above = stats.ttest_1samp(arm - base, -0.05, alternative="greater")
    below = stats.ttest_1samp(arm - base, 0.05, alternative="less")
    assert (effect.verdict, effect.low > 0) == ("same", True)
    assert effect.equivalence_p_value == pytest.approx(max(above.pvalue, below.pvalue))
    ends = above.confidence_interval().low, below.confidence_interval().high
    assert (effect.verdict_low, effect.verdict_high) == pytest.approx(ends)
    assert effects([base, arm], analysis=within(0.03))[0].verdict == "higher"


def test_same_is_holm_corrected_within_the_metric():
    base, marginal = [0, 0, 0], [-0.5, 0, 0.5]
    for other, verdict in {(3, -3, 0.1): "cannot tell", (0.01, -0.01, 0): "same"}.items():
        assert effects([base, marginal, other], analysis=within(1))[0].verdict == verdict


@pytest.mark.parametrize("variance", ["paired", "pooled"])
def test_an_effect_at_the_margin_is_seldom_the_same(variance):
    draw, metrics = np.random.default_rng(0), [f"m{n}" for n in range(2000)]
    values = draw.normal(size=(4, 3, 2000)) + np.array([0, 5, 0, 0])[:, None, None]
    found = from_array(values, grid(arm="abcd"), analysis=within(5, variance, metrics))
    at_margin, null = (np.mean([e.verdict == "same" for e in found.effects[n::3]]) for n in (0, 1))
    print(f"same at the margin {at_margin:.4f}, and with no effect {null:.4f}")
    assert at_margin <= 0.06
    assert null > 0.5


@pytest.mark.parametrize("variance", ["paired", "pooled"])
@pytest.mark.parametrize(
    "points", [grid(code=(0, 2)), grid(lr=(1, 2, 3)), grid(code=(0.5, 0.2, 0), attention="fg")]
)
def test_every_interval_agrees_with_its_verdict(points, variance):
    draw, margins = np.random.default_rng(0), {}
    scores = {point.name: {seed: {} for seed in range(4)} for point in points}
    for metric in map(str, range(100)):
        values = noisy(len(points), 4, int(metric)) + draw.normal(0, 3, (len(points), 1))
        fields = {"step": 1, "error": 2} if draw.random() < 0.3 else {}
        values = values.round() if fields else values
        values[-1] = values[0] if draw.random() < 0.1 else values[-1]
        values[draw.random(values.shape) < 0.04] = math.nan
        lost = draw.choice([None, None, None, DIVERGED, UNFINISHED])
        for (arm, seed), value in np.ndenumerate(values):
            score = Score(value, lost=lost if math.isnan(value) else None, **fields)
            scores[points[arm].name][seed][metric] = score
        margins |= {metric: draw.uniform(1, 8)} if draw.random() < 0.8 else {}
    baselines = {point.name: points[0].name for point in points[1:]}
    found = compare_arms(scores, baselines, points, {}, Analysis(variance=variance, within=margins))

    seen = Counter()
    for each in (*found.effects, *found.slopes, *found.grid):
        low, high, read = each.verdict_low, each.verdict_high, "cannot tell"
        if low is None:
            assert each.withheld_because or each.low is None
        elif each.margin and -each.margin < low <= high < each.margin:
            read = "same"
        else:
            read = "higher" if low > 0 else "lower" if high < 0 else read
            assert low <= each.low + 1e-9
            assert high >= each.high - 1e-9
        assert each.verdict == read
        seen[read] += 1
    assert len(seen) == 4


def test_an_interval_reaches_the_margin_where_only_that_test_failed():
    arms = [[0, 0, 0], [0.4, 0.5, 0.6], [5, 5.1, 5.2], [-5, -5.1, -5.2]]
    effect = effects(arms, analysis=within(0.76))[0]
    assert effect.verdict == "higher"
    assert 0 < effect.verdict_low < effect.high < 0.76 < effect.verdict_high


def test_a_slope_is_the_same_if_its_change_over_the_span_is():
    values = np.random.default_rng(0).normal(0, 1e-3, (4, 3, 1))
    values += np.array([0, 0.01, 0.02, 0.1])[:, None, None]
    points = grid(batch=(0, 100, 200, 1000))
    for margin, verdict in {0.11: "same", 0.09: "higher"}.items():
        found = from_array(values, points, analysis=within(margin, metrics=["m0"]))
        assert [(s.verdict, s.margin) for s in found.slopes] == [(verdict, margin / 1000)]
        assert verdict in write_findings(found, ["m0"])[0]


def test_a_finding_of_same_outlasts_the_correction_over_metrics(tmp_path):
    text = table("a,b", base=["0,0"] * 3, arm=["-0.5,3", "0,-3", "0.5,0"])
    (told,) = compared(tmp_path, text, analysis=within(1, metrics="a")).findings
    assert "a is the same to within 1 (-0.8429 to +0.8429)" in told
    assert told.endswith("cannot tell for b; the change could still be as large as 7.4524.")
    (told,) = compared(tmp_path, text, analysis=within(1, metrics="ab")).findings
    assert "the evidence on a does not outlast" in told


@pytest.mark.parametrize(("scores", "most"), [("0.2 0.3 0.7 0.2", "1.0"), ("20 30 70 20", "100.0")])
def test_an_accuracy_could_not_change_by_more_than_its_range(tmp_path, scores, most):
    text = table("accuracy", base=scores.split()[:2], arm=scores.split()[2:])
    found = compared(tmp_path, text)
    assert found.effects[0].verdict_high > float(most) == found.effects[0].ceiling
    assert f"could still be as large as {most}000." in found.findings[0]


@pytest.mark.parametrize("variance", ["paired", "pooled"])
def test_equal_accuracies_vary_by_at_least_one_item(variance):
    values = np.array([[50, 53, 48], [50, 53, 48], [50, 53, 49], [51, 54, 49]]) / 100
    fields = {"step": lambda *_: 0.01, "error": lambda *_: 0.05}
    for margin, verdict in {0.01: "cannot tell", 0.05: "same"}.items():
        found = effects(values, analysis=within(margin, variance), **fields)
        assert [(e.verdict, e.spread) for e in found] == [(verdict, pytest.approx(0.01))] * 3
        assert all(effect.low < 0 < effect.high for effect in found)


def test_one_measurement_under_two_names_is_the_same_without_any_doubt():
    fields = {"step": lambda *_: 0.01, "origin": lambda _, seed: f"step {seed}"}
    (effect,) = effects([[0.5, 0.6]] * 2, analysis=within(1e-6), **fields)
    assert (effect.verdict, effect.verdict_low, effect.verdict_high) == ("same", 0, 0)
    assert remarks(effects([[0.5, 0.6]] * 2, analysis=None, **fields)[0]) == "identical scores"


@pytest.mark.parametrize(
    ("metric", "margin", "verdict"),
    [("loss", 0.05, "same"), ("loss", 0.001, "cannot tell"), ("acc", 0.05, "cannot tell")],
)
def test_equal_cells_of_a_table_say_no_more_than_their_digits(tmp_path, metric, margin, verdict):
    text = table(metric, base=[0.42, 0.44, 0.4], arm=[0.42, 0.44, 0.4])
    (effect,) = compared(tmp_path, text, analysis=within(margin, metrics=[metric])).effects
    assert effect.verdict == verdict


def test_the_command_takes_margins_and_shows_the_verdicts_intervals(tmp_path):
    arm = ["2.01,7,1", "2.09,5.1,2", "2.2,2,4"]
    (path := tmp_path / "t.csv").write_text(
        table("Loss,f1,other", base=["2,5,1", "2.1,5,1", "2.2,5,1"], arm=arm)
    )
    options = "--within", "loss=5e-2", "--within", "f1=1", "--export", tmp_path / "out"
    found = as_json("compare", path, *options)
    assert found["analysis"] == {"variance": "paired", "within": {"Loss": 0.05, "f1": 1}}
    assert [effect["margin"] for effect in found["effects"]] == [0.05, 1, None]
    row = next(csv.DictReader((tmp_path / "out" / "effects.csv").read_text().splitlines()))
    assert float(row["Verdict high"]) == found["effects"][0]["verdict_high"] < float(row["High"])
    shown = " ".join(command("compare", path, *options)[0].split())
    assert "-0.0169 to +0.0169 same (within 0.05)" in shown
    assert "-6.5697 to +5.9697 cannot tell (could be up to 6.5697)" in shown
    assert "signal noise signal/noise 3 seeds 6 seeds 12 seeds" in shown


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("los=1", "no metric 'los'. Did you mean 'loss'?"),
        ("loss", "takes NAME=NUMBER"),
        ("loss=1 LOSS=2", "twice"),
        *((f"loss={bad}", "not a number above 0") for bad in ("0", "-1", "1%", ".inf", "true")),
    ],
)
def test_a_wrong_margin_is_refused(tmp_path, given, message):
    (path := tmp_path / "t.csv").write_text(table("loss", a=[1, 2], b=[2, 4]))
    options = [word for each in given.split() for word in ("--within", each)]
    assert message in command("compare", path, *options, status=2)[1]


@pytest.mark.parametrize(("arms", "seeds"), [(2, 2), (2, 3), (4, 3), (5, 6)])
def test_the_detectable_effect_is_found_with_the_stated_power(arms, seeds):
    values = noisy(arms, seeds)
    analysis = Analysis(variance="pooled")
    (found,) = from_array(values[..., None], grid(arm="abcde"[:arms]), None, analysis).sensitivity
    noise = math.sqrt(values.var(1, ddof=1).mean())
    assert found.signal_to_noise == pytest.approx(values.mean(1).std(ddof=1) / noise)
    assert list(found.detectable) == [seeds, 2 * seeds, 4 * seeds]
    for count, size in found.detectable.items():
        freedom, error = (arms - 1) * (count - 1), least_squares(values)[0] * math.sqrt(2 / count)
        critical = stats.t.isf(0.025 / (arms - 1), freedom)
        assert stats.nct.sf(critical, freedom, size / error) == pytest.approx(0.8, abs=1e-3)
