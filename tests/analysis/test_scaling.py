"""`mixlab scaling` recovers known laws, says how sure it is, and reads people's tables."""

import csv
import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from mixlab.analysis.estimates import Score
from mixlab.analysis.scaling.forecast import RunSize, ScalingRuns, forecast
from tests.commands import as_json, command

OVERTRAINING = Path(__file__).parents[3] / "shared" / "data" / "scaling" / "overtraining.csv"
SIZES = (10**7, 3 * 10**7, 10**8, 3 * 10**8)


def shared_exponent(parameters, tokens):
    return 1.7 + 200 / parameters**0.3 + 600 / tokens**0.3


def chinchilla(parameters, tokens):
    return 1.69 + 406.4 / parameters**0.34 + 410.7 / tokens**0.28


def rows_of(law=shared_exponent, sizes=SIZES, ratios=(20,), arm="a"):
    return [(arm, n, n * ratio, law(n, n * ratio)) for n in sizes for ratio in ratios]


def write(path, rows, header=("arm", "parameters", "tokens", "loss")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def scaling(folder, rows, asked=(), *options):
    if asked:
        header = ("arm", "parameters", "tokens")[-len(asked[0]) :]
        options += ("--predict", write(folder / "asked.csv", asked, header))
    return as_json("scaling", write(folder / "runs.csv", rows), *options)


@pytest.mark.parametrize(
    ("law", "numbers"),
    [(shared_exponent, (1.7, 200, 0.3, 600, 0.3)), (chinchilla, (1.69, 406.4, 0.34, 410.7, 0.28))],
)
def test_two_ratios_give_the_law_and_the_best_size(tmp_path, law, numbers):
    found = scaling(tmp_path, rows_of(law, ratios=(5, 80)), (), "--budget", "1e21")
    (fitted,) = found["laws"]
    assert [fitted[n] for n in ("E", "A", "alpha", "B", "beta")] == pytest.approx(numbers, rel=1e-3)
    sizes = np.geomspace(1e8, 1e11, 10_000)
    (best,) = fitted["best"]
    assert best["parameters"] == pytest.approx(sizes[law(sizes, 1e21 / 6 / sizes).argmin()], 2e-3)
    assert 6 * best["parameters"] * best["tokens"] == pytest.approx(best["flops"])


def test_predictions_come_in_the_order_asked_and_widen_with_distance(tmp_path):
    rows = rows_of() + rows_of(lambda *run: 1.1 * shared_exponent(*run), arm="b")
    asked = [("b", 10**10, 2 * 10**11), ("a", 10**9, 2 * 10**10), ("a", 10**10, 2 * 10**11)]
    found = scaling(tmp_path, rows, asked)["predictions"]
    assert [list(p) for p in found] == [["arm", "parameters", "tokens", "value", "low", "high"]] * 3
    assert [(p["arm"], p["parameters"], p["tokens"]) for p in found] == asked
    truth = [shared_exponent(n, d) * (1.1 if arm == "b" else 1) for arm, n, d in asked]
    assert [p["value"] for p in found] == pytest.approx(truth, rel=1e-4)
    assert 1 < found[1]["high"] / found[1]["low"] < found[2]["high"] / found[2]["low"]
    every_arm = scaling(tmp_path, rows, [run[1:] for run in asked[:2]])["predictions"]
    assert [p["arm"] for p in every_arm] == ["a", "b", "a", "b"]


def test_one_ratio_is_fitted_to_compute_and_knows_no_other_ratio(tmp_path):
    found = scaling(tmp_path, rows_of(), [("a", 10**9, 2 * 10**10), ("a", 10**8, 2 * 10**11)])
    (law,), (usual, other) = found["laws"], found["predictions"]
    assert (law["form"], law["B"], law["best"]) == ("compute", None, [])
    assert law["E"] + law["A"] / (6 * 10**9 * 2 * 10**10) ** law["alpha"] == pytest.approx(
        usual["value"]
    )
    assert usual["low"] < usual["value"] < usual["high"]
    assert other["low"] is other["high"] is None
    assert "needs two ratios" in found["notes"][0]
    assert "only near 2B tokens" in found["notes"][-1]


@pytest.mark.parametrize("ratios", [(20,), (5, 80)])
def test_three_sizes_give_no_interval_and_fewer_are_refused(tmp_path, ratios):
    asked = [("a", 10**9, 2 * 10**10)]
    (found,) = scaling(tmp_path, rows_of(sizes=SIZES[:3], ratios=ratios), asked)["predictions"]
    assert found["value"] == pytest.approx(shared_exponent(*asked[0][1:]), rel=1e-3)
    assert found["low"] is found["high"] is None
    table = write(tmp_path / "few.csv", rows_of(sizes=(*SIZES[:2], SIZES[1] + 5), ratios=ratios))
    _, error = command("scaling", table, status=2)
    assert "2 size(s) (10M and 30M parameters). A law needs three sizes" in error


def bent(parameters, tokens):
    """A loss that no law here describes exactly, since its exponent drifts."""
    return shared_exponent(parameters, tokens) * (1 + 0.002 * math.log(parameters / 10**7) ** 2)


@pytest.mark.parametrize(
    ("law", "ratios", "tables"),
    [
        (shared_exponent, (20,), 20),
        pytest.param(shared_exponent, (20,), 400, marks=pytest.mark.long),
        pytest.param(bent, (20,), 400, marks=pytest.mark.long),
        pytest.param(chinchilla, (5, 20, 80), 200, marks=pytest.mark.long),
        pytest.param(bent, (5, 20, 80), 200, marks=pytest.mark.long),
    ],
)
def test_the_intervals_hold_a_larger_run(law, ratios, tables):
    draw, held, asked = np.random.default_rng(0), 0, RunSize("a", 10**9, 2 * 10**10)
    for _ in range(tables):
        rows = rows_of(lambda *run: law(*run) * draw.lognormal(0, 0.003), ratios=ratios)
        runs = ScalingRuns("loss", {RunSize(*row[:3]): [Score(row[3])] for row in rows}, [])
        (found,) = forecast(runs, [asked])[0].predictions
        held += found.low < law(*asked[1:]) * draw.lognormal(0, 0.003) < found.high
    assert held >= 0.9 * tables


def test_noisy_seeds_widen_an_interval_that_the_back_test_would_not(tmp_path):
    asked = [("a", 10**9, 2 * 10**10)]
    seeds = [(*row[:3], row[3] * factor) for row in rows_of() for factor in (0.99, 1, 1.01)]
    quiet, noisy = (scaling(tmp_path, rows, asked)["predictions"][0] for rows in (rows_of(), seeds))
    assert noisy["value"] == pytest.approx(quiet["value"])
    assert noisy["high"] - noisy["low"] > 2 * (quiet["high"] - quiet["low"])


def test_one_bad_run_hardly_moves_the_law(tmp_path):
    rows, asked = rows_of(ratios=(5, 20, 80)), [("a", 10**9, 2 * 10**10)]
    rows[4] = (*rows[4][:3], 1.2 * rows[4][3])
    (found,) = scaling(tmp_path, rows, asked)["predictions"]
    assert found["value"] == pytest.approx(shared_exponent(*asked[0][1:]), rel=3e-3)


def test_a_size_with_a_diverged_seed_is_left_out(tmp_path):
    rows = [*rows_of(), ("a", SIZES[0], 20 * SIZES[0], ""), ("a", *rows_of()[3][1:3], "diverged")]
    found = scaling(tmp_path, rows)
    assert [point["parameters"] for point in found["laws"][0]["points"]] == [*SIZES[:3]]
    assert "a at 300M on 6B tokens was left out, since a run diverged." in found["notes"]
    assert any("1 run(s) without a score" in note for note in found["notes"])


def test_a_score_that_does_not_fall_is_said_not_to(tmp_path):
    found = scaling(tmp_path, rows_of(lambda n, _: math.log(n), ratios=(5, 80)))
    assert found["laws"][0]["best"] == []
    assert any("does not fall with compute" in note for note in found["notes"])


@pytest.mark.parametrize(
    "text",
    [
        "arm,parameters,tokens,loss\na,30M,600m,3.5\na,0.15B,3e9,3.1\na,1.4 B,0.028T,2.6",
        'Arm,Parameters,Tokens,Loss\na,"30,000,000",600_000_000,3.5\nA,150000k,3 billion,3.1\n'
        "a,1.40E+09,28 000 000 000,2.6",
        "Runs\n\nloss;tokens;arm;parameters;seed\n3,5;600M;a;30.000.000;0\n3,1;3B;a;150M;0\n"
        "2,6;2,8E+10;a;1,4B;0",
        "arm,lr,parameters,tokens,loss,acc\na,1,30M,600M,3.4,1\na,1,30M,600M,3.6,1\n"
        "a,1,150M,3B,3.1,1\na,1,1400M,28B,2.6,1",
    ],
)
def test_counts_are_read_as_people_write_them(tmp_path, text):
    (tmp_path / "runs.csv").write_text(text)
    points = as_json("scaling", tmp_path / "runs.csv")["laws"][0]["points"]
    assert [(p["parameters"], p["tokens"], p["value"]) for p in points] == [
        (30 * 10**6, 600 * 10**6, 3.5),
        (150 * 10**6, 3 * 10**9, 3.1),
        (1400 * 10**6, 28 * 10**9, 2.6),
    ]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("arm,parameters,loss\na,1M,3", [], "no column `tokens`"),
        ("arm,parameters,tokens,loss\na,1.4,1B,3", [], "line 2: parameters is '1.4', which is not"),
        ("arm,parameters,tokens,loss\na,1M,,3", [], "line 2: tokens is ''"),
        ("arm,parameters,tokens,loss\na,small,1B,3", [], "line 2: parameters is 'small'"),
        ("arm,parameters,tokens,loss\n,1M,1B,3", [], "line 2: the arm is empty"),
        ("arm,parameters,tokens,loss\na,1M,1B,-3", [], "needs a loss above zero"),
        ("arm,parameters,tokens,acc\na,1M,1B,0.3", [], "acc is not one"),
        ("arm,parameters,tokens,x,y\na,1M,1B,3,3", [], "Name one with --metric: x, y"),
        ("arm,parameters,tokens,loss\na,1M,1B,3", ["--metric", "lose"], "Did you mean 'loss'"),
        ("arm,parameters,tokens,loss\na,1M,1B,3", ["--budget", "nan"], "--budget takes FLOPs"),
        ("arm,seed,parameters,tokens,loss\na,0,1M,1B,3\na,0,1e6,1B,3", [], "on line 2 too"),
        ("arm,seed,parameters,tokens,loss\na,mean,1M,1B,3", [], "sums up other rows"),
        (
            "arm,parameters,tokens,loss\na,1M,1B,3",
            ["--predict", "b.csv"],
            "line 2: there is no arm",
        ),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, text, options, message):
    (tmp_path / "runs.csv").write_text(text)
    (tmp_path / "b.csv").write_text("arm,parameters,tokens\nb,1B,20B")
    assert message in command("scaling", "runs.csv", *options, status=2, cwd=tmp_path)[1]


def test_the_export_draws_the_laws_and_keeps_names_as_text(tmp_path):
    name = "=<b>$x$"
    table = write(tmp_path / "runs.csv", rows_of(ratios=(5, 80), arm=name) + rows_of(arm="one"))
    output, _ = command("scaling", table, "--export", tmp_path / "out")
    assert f"{name} 1.7 + 200/N^0.300 + 600/D^0.300" in " ".join(output.split())
    assert name in "".join(ElementTree.parse(tmp_path / "out/laws.svg").getroot().itertext())
    assert f"'{name}" in (tmp_path / "out/best-sizes.csv").read_text()


def test_the_manuals_table_is_fitted(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "scaling.md").read_text(encoding="utf-8")
    (tmp_path / "runs.csv").write_text(page.partition("```csv\n")[2].partition("```")[0])
    (law,) = as_json("scaling", tmp_path / "runs.csv", "--budget", "1e21")["laws"]
    assert law["best"][0]["low"] < law["best"][0]["value"]


@pytest.mark.skipif(not OVERTRAINING.exists(), reason="needs the runs of Gadre et al. (2024)")
def test_published_runs_are_predicted(tmp_path):
    _, *rows = csv.reader(OVERTRAINING.read_text().splitlines())
    small, large = ([r for r in rows if (int(r[1]) > 412e6) == side] for side in (False, True))
    found = scaling(tmp_path, small, [row[:3] for row in large])["predictions"]
    pairs = [(each, float(row[3])) for each, row in zip(found, large, strict=True)]
    assert len(pairs) == 6
    assert all(abs(p["value"] / loss - 1) < 0.015 for p, loss in pairs if p["parameters"] < 2e9)
    assert sum(p["low"] <= loss <= p["high"] for p, loss in pairs) >= 5
    assert max(p["high"] / p["value"] for p in found) <= 1.08
