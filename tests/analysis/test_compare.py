import csv
import gzip
import io
import itertools
import random

import numpy as np
import pytest

from mixlab.analysis.decisions import decision_accuracy
from mixlab.analysis.design import DesignPoint, find_sweeps
from mixlab.analysis.estimates import Score
from mixlab.analysis.permutation import permutation_test
from mixlab.analysis.score_table import compare_table
from mixlab.errors import InputError
from mixlab.report.export import as_csv, as_latex, as_markdown
from mixlab.report.table import Table
from tests.commands import as_json, command

PLAIN = "arm,seed,loss\nbase,0,1.5\nbase,1,2.5\ncafé,0,1.25\ncafé,1,2\n"


def compared(tmp_path, text, **options):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return compare_table(tmp_path / "t.csv", **options)


def grid_rows():
    """The slope on `code` is 2 with full attention, and 3 with gists."""
    draw = random.Random(0)
    return [
        f"code={code} attention={kind},{seed},"
        f"{seed + 2 * code + (kind == 'gist') * (0.5 + code) + draw.gauss(0, 0.01)}"
        for code, kind, seed in itertools.product((0, 0.25, 1), ("full", "gist"), range(4))
    ]


def test_a_planted_slope_and_interaction_are_recovered(tmp_path):
    found = compared(tmp_path, "\n".join(["arm,seed,loss", *grid_rows()]))
    (slope,) = found.slopes
    assert (slope.setting, slope.verdict, slope.low < 2.5 < slope.high) == ("code", "higher", True)
    assert {term.term: term.difference for term in found.grid} == pytest.approx(
        {"code=0.25": 0.625, "code=1": 2.5, "attention=gist": 0.5 + 1.25 / 3}
        | {"code=0.25 x attention=gist": 0.25, "code=1 x attention=gist": 1},
        abs=0.03,
    )
    assert {term.verdict for term in found.grid} == {"higher"}
    assert found.findings[0].startswith("As code goes from 0 to 1: loss is higher by 2.")


def test_row_order_does_not_matter_and_a_missing_run_drops_its_seed(tmp_path):
    first, *rows = grid_rows()
    rows[-1] = rows[-1].rpartition(",")[0] + ",NaN"
    del rows[3]
    ordered = compared(tmp_path, "\n".join(["arm,seed,loss", first, *rows]))
    random.Random(0).shuffle(rows)
    assert compared(tmp_path, "\n".join(["arm,seed,loss", first, *rows])) == ordered
    assert [effect.dropped for effect in ordered.effects] == [1, 0, 0, 0, 1]
    assert (ordered.slopes[0].seeds, ordered.slopes[0].dropped) == (2, 2)
    assert "a run has no score" in ordered.notes[0]


def test_settings_that_move_together_get_no_slope():
    points = [DesignPoint(str(n), None, {"a": n, "b": 2 * n, "c": n * n}) for n in range(5)]
    assert [line.setting for line in find_sweeps(points)] == ["c"]
    (line,) = find_sweeps(
        [DesignPoint(tokens, None, {"tokens": tokens}) for tokens in ("1k", "3k")]
    )
    assert line.weights == pytest.approx([-1 / 2000, 1 / 2000])


def test_the_permutation_test_holds_for_tasks_that_share_their_models():
    draw, shares = np.random.default_rng(0), np.linspace(0, 1, 6)
    (line,) = find_sweeps(
        [DesignPoint(str(share), None, {"code": share}) for share in shares.tolist()]
    )

    def p_values(slopes):
        table = draw.normal(size=(6, 3, 1)) + draw.normal(0, 0.3, (6, 3, 8))
        table += shares[:, None, None] * slopes
        scores = {
            arm: {seed: dict(enumerate(map(Score, row))) for seed, row in enumerate(seeds)}
            for arm, seeds in zip(line.arms, table.tolist(), strict=True)
        }
        test = permutation_test(scores, "all", range(8), line)
        return test.mean.p_value, test.variance.p_value, test.upper_quartile.p_value

    null = np.array([p_values(0) for _ in range(100)])
    assert ((null <= 0.05).mean(0) <= 0.1).all()
    assert null.mean(0) == pytest.approx([0.5] * 3, abs=0.08)
    assert p_values(np.tile([-2, 2], 4))[1] < 0.001
    assert p_values(-5)[0] < 0.001


@pytest.mark.parametrize(
    ("small", "share"), [([1, 2, 3], 1), ([3, 2, 1], 0), ([2, 1, 3], 2 / 3), ([1, 1, 1], 0.5)]
)
def test_decision_accuracy(small, share):
    values = {"s": small, "l": [10, 20, 30]}
    scores = {f"{k}{n}": {0: {"m": Score(v[n])}} for k, v in values.items() for n in range(3)}
    sizes = {size: {str(n): f"{size}{n}" for n in range(3)} for size in values}
    assert decision_accuracy(scores, ["m"], sizes)[0].accuracy == pytest.approx(share)


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace(",", ";").replace(".", ",").encode("cp1252"),
        gzip.compress(PLAIN.encode()),
        "Results, March\n\n" + PLAIN.replace(",", ", ").replace("arm", "Arm") + ",,\n",
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(PLAIN.splitlines())),
        'arm,seed,loss,note\nbase,0.0,"1,5",ok\nbase,1,250%,\ncafé,0,1.25,x\ncafé,1,2e0,y\n',
    ],
)
def test_a_table_is_read_as_people_save_it(tmp_path, saved):
    assert compared(tmp_path, saved).effects == compared(tmp_path, PLAIN).effects


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "base,1,3\n", "line 6: the arm 'base' has seed 1 on line 3 too"),
        (PLAIN + "base,Mean,2\n", "line 6: the seed 'Mean' sums up other rows"),
        (PLAIN.replace("1.25", "1.2x"), "line 4: loss is '1.2x', which is not a number"),
        (PLAIN.replace("1.25", "1,25"), "line 4: the row has 4 cell"),
        (PLAIN.replace("seed", "run"), "no column `seed`"),
        (PLAIN.replace("café", '"café'), "quoted cell"),
        ("arm,seed,loss\na,0,1\n", "only the arm 'a'"),
        ("arm,seed,x,x\na,0,1,1\n", "two columns are called 'x'"),
        ("", "no column `arm`"),
    ],
)
def test_a_wrong_table_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        compared(tmp_path, text)


def test_the_command_takes_settings_chance_and_item_errors(tmp_path):
    rows = ["arm,seed,lr,acc,acc_stderr", "a,0,1,0.25,0.02", "b,0,3,0.27,0.02"]
    (table := tmp_path / "t.csv").write_text("\n".join(rows))
    options = "--setting", "lr", "--chance", "acc=0.25", "--export", tmp_path / "out"
    found = as_json("compare", table, *options)
    (effect,) = found["effects"]
    assert (effect["low"], effect["at_chance"], effect["item_noise"]) == (None, True, 0.02)
    assert found["slopes"][0]["slope"] == pytest.approx(0.01)
    assert (tmp_path / "out" / "slopes.tex").exists()
    assert "One seed gives no interval" in command("compare", table)[0]


def test_names_stay_text_in_every_export():
    names = ["=1+1", " @SUM(A1)", "-x", "a|b <i>*c*</i>", r"[\input{x}] 5% a_b & --"]
    table = Table("", "", ["=name", ">value"], [[name, -1 / 3] for name in names])
    header, *rows = csv.reader(io.StringIO(as_csv(table)))
    assert [row[0] for row in (header, *rows[:3])] == ["'=name", "'=1+1", "' @SUM(A1)", "'-x"]
    assert float(rows[0][1]) == -1 / 3
    assert {line.count("|") for line in as_markdown(table).splitlines()} == {3}
    assert not {"<", "*"} & set(as_markdown(table))
    assert r"{[}\textbackslash{}input\{x\}] 5\% a\_b \& -{}- & -0.3333 \\" in as_latex(table)
