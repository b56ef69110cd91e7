"""A paper's figures: their files, their colours, and axes that no unstable run flattens."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from mixlab.analysis.design import DesignPoint, find_sweeps
from mixlab.analysis.effects import paired_effects
from mixlab.analysis.estimates import Score
from mixlab.analysis.results import RunResult
from mixlab.report.panels import PlotStyle, assign_colours
from mixlab.report.plots import dose_plot, effect_plot, forest_plot, progress_plot
from tests.commands import as_json

SCORES = {"a": [2.0, 2.1, 2.05], "b": [2.2, 2.35, 2.3], "c": [2.3, 700, 2.4]}
COLOURS = assign_colours(SCORES)


def legend_colours(figure):
    (legend,) = figure.legends
    pairs = zip(legend.get_texts(), legend.get_lines(), strict=True)
    return {text.get_text(): line.get_color() for text, line in pairs}


def test_an_export_has_each_figure_as_pdf_and_only_the_chosen_metrics(paper, tmp_path):
    options = ["--metric", "bpb/text", "--arm", "base", "--arm", "long*"]
    options += ["--label", "long_&wide=Wide $x$", "--label", "bpb/text=Prose"]
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/mine.pdf").write_text("mine")
    as_json("report", paper.id, tmp_path, *options)
    names = {
        "effects-bpb-text",
        "progress-bpb-text",
        "time-bpb-text",
        "forest-long_-wide-difference-from-the-baseline",
    }
    names |= {"curves-loss", "curves-loss-text", "curves-loss-code", "curves-grad_norm"}
    files = {f"{name}.{ending}" for name in names for ending in ("pdf", "svg")}
    assert {path.name for path in (tmp_path / "figures").iterdir()} == {"mine.pdf", *files}
    data = (tmp_path / "figures/effects-bpb-text.pdf").read_bytes()
    assert (data[:5], b"/FontFile2" in data, b"/Type3" in data) == (b"%PDF-", True, False)
    assert b"CreationDate" not in data
    for name in ("effects-bpb-text", "curves-loss-code"):
        text = "".join(ElementTree.parse(tmp_path / f"figures/{name}.svg").getroot().itertext())
        assert ("Wide $x$" in text, "slow" in text) == (True, False)

    header, _, *rows = (tmp_path / "runs.md").read_text().splitlines()
    assert (header, len(rows)) == ("| arm | seed | status | Prose |", 6)
    effects = (tmp_path / "effects.tex").read_text()
    assert (effects.count(r"\\"), r"Wide \$x\$" in effects) == (2, True)
    assert all("quiz/accuracy" in (tmp_path / n).read_text() for n in ("runs.csv", "effects.csv"))


def test_an_arm_has_one_colour_in_every_figure_whatever_is_selected(paper):
    every = legend_colours(paper.figures("bpb/text")["curves-loss"])
    assert list(every) == ["base", "slow", "long_&wide", "wild (a run diverged)"]
    assert len(set(every.values())) == 4
    for name, figure in paper.figures("bpb/text", arms="long*").items():
        drawn = {line.get_color() for line in figure.axes[0].lines}
        assert drawn & set(every.values()) == {every["long_&wide"]}, name


def test_scores_during_training_end_in_the_final_score(paper):
    run, figure = paper.runs[0], paper.figures("bpb/text", arms="base")["progress-bpb-text"]
    assert figure.axes[0].lines[0].get_xydata().tolist() == [
        [768, run.metrics["bpb/text/step-3"]],
        [1024, run.metrics["bpb/text"]],
    ]


def test_the_guides_python_runs(paper, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/how-to/make-a-table-and-figures.md").read_text()
    example = page.partition("```python\n")[2].partition("```")[0]
    monkeypatch.chdir(tmp_path)
    exec(example.replace("quickstart", paper.name), names := {})
    assert r"Arm & Prose $\downarrow$ & Code $\downarrow$" in names["latex"]
    assert b"/Type3" not in (tmp_path / "effects.pdf").read_bytes()


def panels_with_a_wild_run(style):
    scores = {a: {n: {"m": Score(x)} for n, x in enumerate(own)} for a, own in SCORES.items()}
    effects = paired_effects(scores, {"b": "a", "c": "a"})
    runs = [
        RunResult.model_construct(arm_name=arm, seed=seed, status="finished", metrics={"m": value})
        for arm, own in SCORES.items()
        for seed, value in enumerate(own)
    ]
    sweeps = [*find_sweeps([DesignPoint(arm, None, {"x": 10**n}) for n, arm in enumerate(SCORES)])]
    lines = {(run.arm_name, run.seed): {1: 3.0, 2: run.metrics["m"]} for run in runs}
    forest = {effect.arm: [(effect, effect.difference)] for effect in effects}
    return [
        (effect_plot(effects, style), "x"),
        (forest_plot(forest, "difference", style)[1], "x"),
        (dose_plot(sweeps, ["m"], runs, style)[0], "y"),
        (progress_plot("m", lines, style), "y"),
    ]


@pytest.mark.parametrize("unstable", [True, False])
def test_an_unstable_run_is_marked_at_the_edge_of_the_others_axis(unstable):
    """A large score from a run that trained normally is a result, and stays on the axis."""
    marked = {"unstable_runs": {("c", 1)}, "unstable_effects": {"c"}} if unstable else {}
    for panel, axis in panels_with_a_wild_run(PlotStyle(COLOURS, **marked)):
        (axes,) = panel.axes
        assert (axes.get_xscale() == "log") == panel.get_label().startswith("dose")
        low, high = getattr(axes, f"get_{axis}lim")()
        edges = [line.get_color() for line in axes.lines if line.get_marker() in ("^", ">")]
        assert (high - low < 2, edges) == (unstable, [COLOURS["c"]] * unstable), panel.get_label()
