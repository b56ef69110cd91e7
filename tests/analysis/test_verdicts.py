"""A verdict or a finding is given only where it is earned."""

import itertools
import math
import re
import unicodedata

import numpy as np
import pytest
from scipy import stats

from mixlab.analysis.comparison import compare_arms
from mixlab.analysis.design import DesignPoint
from mixlab.analysis.estimates import Score
from mixlab.analysis.findings import write_findings
from mixlab.errors import InputError
from tests.analysis.test_compare import compared
from tests.commands import as_json, command

NOISE = [0.003, -0.002, 0.001, -0.004, 0.002, 0.0]


def table(header, **arms):
    rows = (f"{arm},{n},{cells}" for arm, own in arms.items() for n, cells in enumerate(own))
    return "\n".join([f"arm,seed,{header}", *rows])


def claims(told):
    return [text for text in told if re.search("is (higher|lower) by|differ from shuffled", text)]


def from_array(values, points, suites=None, analysis=None):
    """values: [arms, seeds, metrics]. The first arm is the baseline."""
    scores = {
        point.name: {
            seed: {f"m{n}": Score(value) for n, value in enumerate(row)}
            for seed, row in enumerate(seeds)
        }
        for point, seeds in zip(points, np.asarray(values).tolist(), strict=True)
    }
    baselines = {point.name: points[0].name for point in points[1:]}
    return compare_arms(scores, baselines, points, suites or {}, analysis)


def grid(**axes):
    cells = (dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values()))
    return [DesignPoint(str(cell), None, cell) for cell in cells]


@pytest.mark.parametrize(
    ("points", "seeds", "tables"),
    [
        (grid(arm="ab"), 3, 2000),
        pytest.param(grid(code=(0, 0.3, 1), attention="fg"), 4, 2000, marks=pytest.mark.long),
    ],
)
def test_few_null_tables_of_eight_metrics_have_a_finding(points, seeds, tables):
    draw, metrics = np.random.default_rng(0), [f"m{n}" for n in range(8)]
    with_finding = with_verdict = 0
    for _ in range(tables):
        values = draw.normal(size=(len(points), seeds, 8)) + draw.normal(size=(seeds, 8))
        found = from_array(values, points)
        with_finding += bool(claims(write_findings(found, metrics)))
        with_verdict += any(effect.verdict != "cannot tell" for effect in found.effects)
    print(f"findings {with_finding / tables:.4f}, verdicts {with_verdict / tables:.4f}")
    assert with_finding / tables <= 0.06
    assert with_verdict / tables > 0.2


def test_a_finding_outlasts_all_metrics_unless_primary_ones_are_named(tmp_path):
    arm = ["0.7,1,5", "1.0,-1,5.01", "1.3,0.1,4.99"]
    text = table("weak,none,strong", base=["0,0,0"] * 3, arm=arm)
    found = compared(tmp_path, text)
    assert [effect.verdict for effect in found.effects] == ["higher", "cannot tell", "higher"]
    assert re.fullmatch(
        r"arm, against base: strong is higher by 5.0000 \(.*\). The evidence on weak does not "
        r"outlast .*. These seeds cannot tell for none.*",
        found.findings[0],
    )
    (told,) = as_json("compare", tmp_path / "t.csv", "--primary", "Weak")["findings"]
    assert told.startswith("arm, against base: weak is higher by 1.0000")
    assert "no metric 'x'" in command("compare", tmp_path / "t.csv", "--primary", "x", status=2)[1]


@pytest.mark.parametrize(
    ("gains", "digits", "error", "verdict"),
    [
        ((4, 4, 4), 17, ",0.029", "cannot tell"),
        ((4, 4, 4), 3, ",0.029", "cannot tell"),
        ((4, 4, 5), 4, ",0.029", "cannot tell"),
        ((4, 4, 4), 4, ",", "cannot tell"),
        ((60, 60, 60), 4, ",", "cannot tell"),
        ((60, 60, 60), 4, ",0.029", "higher"),
        ((20, 21, 20), 4, ",0.029", "higher"),
    ],
)
def test_tied_seeds_leave_the_verdict_to_the_item_noise(tmp_path, gains, digits, error, verdict):
    def cells(counts):
        return [f"{count / 240:.{digits}f}{error}" for count in counts]

    base = np.array([118, 122, 125])
    text = table("acc,acc_stderr", base=cells(base), arm=cells(base + gains))
    (effect,) = (found := compared(tmp_path, text)).effects
    assert (effect.verdict, bool(claims(found.findings))) == (verdict, verdict == "higher")
    if verdict == "cannot tell":
        assert "since the seeds tie" in found.findings[0]
        assert effect.low < 0 or error == ","


def test_a_tie_but_for_floating_point_gives_no_verdict(tmp_path):
    found = compared(tmp_path, table("loss", base=[2.3, 2.7, 3.1], arm=[2.2, 2.6, 3.0]))
    assert found.effects[0].withheld_because == "the seeds tie"


@pytest.mark.parametrize(
    ("lost", "told"),
    [
        ("diverged,", "diverged in 3 of 6"),
        ("NaN,", "diverged in 3 of 6"),
        ("inf,", "diverged in 3 of 6"),
        ("9.5,Diverged", "diverged in 3 of 6"),
        ("failed,", "failed in 3 of 6"),
        (",", "has no score in 3 of 6"),
        (",running", "3 of 12 runs have not ended"),
    ],
)
@pytest.mark.parametrize("baseline", ["lr=1", "lr=2"])
def test_surviving_seeds_give_no_verdict(tmp_path, lost, told, baseline):
    arms = {"lr=1": ["2,"] * 6, "lr=2": [f"{1.9 + n}," for n in NOISE[:3]] + [lost] * 3}
    found = compared(tmp_path, table("loss,status", **arms), baseline=baseline)
    assert {each.verdict for each in (*found.effects, *found.slopes)} == {"cannot tell"}
    assert (found.effects[0].pairs, found.effects[0].dropped) == (3, 3)
    assert [told in finding for finding in found.findings] == [True]


def test_runs_that_were_never_made_and_other_arms_keep_their_verdicts(tmp_path):
    better = [1.9 + n for n in NOISE]
    arms = {"base": [2] * 6, "a": better[:3], "b": [*better[:5], ""], "c": [*better[:5], "nan"]}
    found = compared(tmp_path, table("loss", **arms))
    assert [effect.verdict for effect in found.effects] == ["lower", "lower", "cannot tell"]


def test_one_contrast_has_one_verdict_in_every_list():
    draw, points = np.random.default_rng(0), grid(code=(0.5, 0), attention="fg")
    values = draw.normal(size=(4, 3, 200)) + np.array([2.5, 2.5, 0, 0])[:, None, None]
    found = from_array(values, points)
    main = [term for term in found.grid if term.term == "code=0"]
    opposite = {"higher": "lower", "lower": "higher", "cannot tell": "cannot tell"}
    assert [slope.verdict for slope in found.slopes] == [opposite[term.verdict] for term in main]
    assert len({slope.verdict for slope in found.slopes}) == 2

    # The slope over three even steps is the last arm's effect.
    values = draw.normal(size=(3, 3, 200)) + np.array([0, 9, 4])[:, None, None]
    found = from_array(values, grid(code=(0, 0.25, 0.5)))
    assert [s.verdict for s in found.slopes] == [e.verdict for e in found.effects[1::2]]
    assert [s.low / 2 for s in found.slopes] == pytest.approx([e.low for e in found.effects[1::2]])


def test_a_finding_quotes_the_change_over_the_values_that_were_tried():
    shares = np.array([0, 0.1, 0.5])
    noise = np.random.default_rng(0).normal(0, 1e-5, (3, 3, 1))
    found = from_array(noise - 2 * shares[:, None, None], grid(code=shares.tolist()))
    assert write_findings(found, ["m0"])[0].startswith(
        "As code goes from 0 to 0.5: m0 is lower by 1.0"
    )


def drawn(draw, logarithmic, curve):
    rates, decays = 10 ** draw.uniform(-3, -1, (2, 6))
    points = [
        DesignPoint(str(n), None, {"lr": rates[n], "decay": decays[n]}, logarithmic)
        for n in range(6)
    ]
    values = curve(np.log10(rates))[:, None, None] + draw.normal(0, 0.002, (6, 3, 1))
    return {slope.setting: slope for slope in from_array(values, points).slopes}


def test_a_setting_with_no_effect_seldom_gets_a_slope_from_anothers_curve():
    draw = np.random.default_rng(0)
    slopes = [drawn(draw, (), lambda x: (x + 1.5) ** 2)["decay"] for _ in range(200)]
    assert np.mean([slope.verdict != "cannot tell" for slope in slopes]) <= 0.06
    assert np.mean([slope.low < 0 < slope.high for slope in slopes]) >= 0.9


def test_a_setting_that_was_drawn_on_a_log_scale_is_fitted_on_one():
    slope = drawn(np.random.default_rng(0), ("lr", "decay"), lambda x: -0.3 * x)["lr"]
    assert (slope.scale, slope.verdict) == ("log10", "lower")
    assert (slope.low, slope.high) == pytest.approx((-0.3, -0.3), abs=0.01)


def test_the_interval_is_that_of_least_squares_where_the_misfit_is_all_the_noise():
    rates, scores = [1, 2, 3, 5, 9], np.array([3, 2, 1.5, 2, 4])
    noise = np.random.default_rng(0).normal(0, 1e-6, (5, 3, 1))
    (slope,) = from_array(scores[:, None, None] + noise, grid(lr=rates)).slopes
    peer = stats.linregress(rates, scores)
    assert slope.high - slope.slope == pytest.approx(stats.t.ppf(0.975, 3) * peer.stderr, rel=1e-3)
    assert (slope.withheld_because, slope.seeds_needed) == ("a straight line does not fit", None)


def test_a_line_through_as_many_draws_as_it_has_terms_gives_no_verdict():
    cells = [{"a": 1, "b": 5}, {"a": 2, "b": 9}, {"a": 4, "b": 6}]
    values = np.arange(3)[:, None, None] + np.random.default_rng(0).normal(0, 0.001, (3, 3, 1))
    found = from_array(values, [DesignPoint(str(cell), None, cell) for cell in cells])
    assert [slope.verdict for slope in found.slopes] == ["cannot tell"] * 2


@pytest.mark.parametrize(
    "header",
    [
        '"acc,none","acc_stderr,none"',
        '"gsm8k/exact_match,strict-match","gsm8k/exact_match_stderr,strict-match"',
        "Acc,acc StdErr",
        "acc,acc (SE)",
        "acc,stderr_acc",
        "Value,Stderr",
    ],
)
def test_a_standard_error_is_no_metric(tmp_path, header):
    base, arm = ["0.41,0.02", "0.42,0.02", "0.40,0.02"], ["0.46,0.02", "0.475,0.02", "0.452,0.02"]
    (effect,) = compared(tmp_path, table(header, base=base, arm=arm)).effects
    assert (effect.item_noise, effect.verdict) == (pytest.approx(0.02), "higher")


def test_names_that_differ_in_case_spacing_or_encoding_are_one(tmp_path):
    split = unicodedata.normalize("NFD", "café")
    rows = ["café code=0,S1,1", f"{split}  code=0,s2,2", "CAFÉ Code = 1,s 1,3"]
    text = "\n".join(["arm,seed,loss", *rows, "café\xa0code=1,S2,5"])
    found = compared(tmp_path, text, baseline="Café code=0")
    assert [(effect.pairs, effect.difference) for effect in found.effects] == [(2, 2.5)]
    assert [(slope.setting, slope.slope) for slope in found.slopes] == [("code", 2.5)]
    with pytest.raises(InputError, match="do not set it apart from 'café code=0'"):
        compared(tmp_path, f"{text}\nCafé code=0,s1,7")
    with pytest.raises(InputError, match="two columns are called 'loss' and 'Loss'"):
        compared(tmp_path, table("loss,Loss", a=["1,1"], b=["2,2"]))


@pytest.mark.parametrize(
    ("rows", "decimal", "difference"),
    [
        (["a\t0\t2,310\t0,41", "b\t0\t2,320\t1"], None, 0.01),
        (["a\t0\t2,310\t0.41", "b\t0\t2,320\t1"], None, 10),
        (["a\t0\t2.310\t0,41", "b\t0\t2.320\t1"], None, 10),
        (["a\t0\t2.310\t1", "b\t0\t2.320\t1"], None, 0.01),
        (["a;0;2,310;1", "b;0;2,320;1"], None, 0.01),
        (["a;0;2,310;0.41", "b;0;2,320;1"], None, 10),
        (["a\t0\t2,310\t0.41", "b\t0\t2,32\t1"], None, 0.01),
        (["a\t0\t2,310\t1", "b\t0\t2,320\t1"], ",", 0.01),
        (["a\t0\t2,310\t1", "b\t0\t2,320\t1"], ".", 10),
        (["a\t0\t2,310\t1", "b\t0\t2,320\t1"], None, "may be 2.31 or 2310.*--decimal"),
        (["0.5\t0.0\t2,310\t1", "b\t0\t2,320\t1"], None, "--decimal"),
        (['a,0,"2,310",1', 'b,0,"2,320",1'], None, "--decimal"),
        (["a;0;987;1", "b;0;1.234;1"], None, "--decimal"),
        (["a\t0\t2,310\t0,41", "b\t0\t2,320\t1"], ".", "other numbers have the decimal mark ','"),
    ],
)
def test_the_decimal_mark_is_decided_once_for_a_file(tmp_path, rows, decimal, difference):
    delimiter = re.search("[\t;,]", rows[1])[0]
    path = tmp_path / "t.txt"
    path.write_text("\n".join([delimiter.join(["arm", "seed", "loss", "other"]), *rows]))
    arguments = "compare", path, *["--decimal", decimal] * bool(decimal)
    if isinstance(difference, str):
        assert re.search(difference, command(*arguments, status=2)[1])
    else:
        assert math.isclose(as_json(*arguments)["effects"][0]["difference"], difference)
