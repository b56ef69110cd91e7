"""Plots effects, loss curves, dose-response curves and forests of tasks as SVG panels."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from matplotlib.axes import Axes

from mixlab.analysis.design import Sweep
from mixlab.analysis.effects import Effect
from mixlab.analysis.estimates import Estimate
from mixlab.analysis.results import RunResult
from mixlab.report.panels import (
    MAX_ARMS,
    VERDICT_COLOURS,
    Colours,
    as_svg,
    assign_colours,
    few_ticks,
    label_as_counts,
    label_log_scale,
    panel,
    row_panel,
)

Curve = Sequence[Mapping[str, float]]

POINTS = 200
MAX_RISE = 3
"""A loss above this multiple of a curve's first loss is ignored when the axis is scaled."""

MAX_PANELS = 30
MAX_TASKS = 150

Forest = Mapping[str, Sequence[tuple[Estimate, float | None]]]
"""Each task's estimate with its size, by the title of the panel."""


class RunCurve(NamedTuple):
    arm: str
    rows: Curve
    diverged: bool


def _draw_interval(axes: Axes, row: int, estimate: Estimate, linewidth: float) -> None:
    """Draw the interval that agrees with the verdict, over a band for the margin if it has one."""
    if margin := estimate.margin:
        band = VERDICT_COLOURS["same"]
        axes.fill_betweenx([row - 0.5, row + 0.5], -margin, margin, color=band, alpha=0.12, lw=0)
    if estimate.verdict_low is not None and estimate.verdict_high is not None:
        ends, colour = (
            [estimate.verdict_low, estimate.verdict_high],
            VERDICT_COLOURS[estimate.verdict],
        )
        axes.plot(ends, [row, row], color=colour, linewidth=linewidth)


def effect_plot(effects: Sequence[Effect]) -> str:
    """Plot each arm's mean difference in one metric, its interval, and each seed's difference."""
    effects, label = effects[:MAX_ARMS], f"{effects[0].metric}: difference from the baseline"
    with row_panel([effect.arm for effect in effects], label, 0.36) as axes:
        for row, effect in enumerate(effects):
            colour = VERDICT_COLOURS[effect.verdict]
            pairs = list(effect.differences.values())
            axes.plot(pairs, [row + 0.22] * len(pairs), "|", color=colour, alpha=0.7)
            _draw_interval(axes, row, effect, 2)
            if effect.difference is not None:
                axes.plot(effect.difference, row, "o", color=colour)
        return as_svg(axes)


def _downsample(curve: Curve, name: str) -> tuple[list[float], list[float]]:
    """Return the tokens and values of a curve, averaged down to at most POINTS points."""
    rows = [row for row in curve if math.isfinite(row.get(name, math.nan))]
    size = max(1, math.ceil(len(rows) / POINTS))
    bins = [rows[start : start + size] for start in range(0, len(rows), size)]
    return (
        [fmean(row["tokens"] for row in part) for part in bins],
        [fmean(row[name] for row in part) for part in bins],
    )


def _scale_to_stable_runs(axes: Axes, name: str, curves: Sequence[RunCurve]) -> None:
    """Scale the axis to the stable runs, so that one that diverged does not flatten the others."""
    values: list[float] = []
    for curve in [curve for curve in curves if not curve.diverged] or curves:
        first = next((row[name] for row in curve.rows if name in row), math.nan)
        most = math.inf if name == "grad_norm" else MAX_RISE * first
        values += (value for value in _downsample(curve.rows, name)[1] if 0 < value <= most)
    if values and min(values) < max(values):
        low, high = min(values), max(values)
        margin = 0.06 * (high - low)
        logarithmic = axes.get_yscale() == "log"
        axes.set_ylim((low / 1.2, high * 1.2) if logarithmic else (low - margin, high + margin))


def _curve_panel(name: str, curves: Sequence[RunCurve], colours: Colours) -> str:
    legend = {curve.arm: colours[curve.arm] for curve in curves} if name == "loss" else None
    with panel(f"curves {name}", name, "tokens", legend=legend) as axes:
        label_as_counts(axes.xaxis)
        if name == "grad_norm" and any(row.get(name, 0) > 0 for c in curves for row in c.rows):
            axes.set_yscale("log")
            label_log_scale(axes.yaxis)
        _scale_to_stable_runs(axes, name, curves)
        for arm, rows, _ in curves:
            x, y = _downsample(rows, name)
            marker = "o" if len(x) == 1 else ""
            axes.plot(x, y, color=colours[arm], linewidth=0.9, alpha=0.75, marker=marker)
            spikes = [row for row in rows if name == "loss" and row["spike"]]
            top = math.inf if axes.get_autoscaley_on() else axes.get_ylim()[1]
            x, y = [row["tokens"] for row in spikes], [min(row["loss"], top) for row in spikes]
            if spikes:
                axes.plot(x, y, "x", color=colours[arm], clip_on=False)
        return as_svg(axes)


def curve_plot(curves: Sequence[RunCurve], colours: Colours) -> list[str]:
    """Return a panel each for the loss, every source's loss and the gradient norm."""
    sources = {name for curve in curves for row in curve.rows for name in row if "/" in name}
    return [_curve_panel(name, curves, colours) for name in ("loss", *sorted(sources), "grad_norm")]


def progress_plot(
    metric: str, lines: Mapping[tuple[str, int], Mapping[int, float]], colours: Colours
) -> str:
    """Plot one metric against the tokens trained on, with a line for each arm and seed."""
    legend = {arm: colours[arm] for arm, _ in lines}
    with panel(f"{metric} by tokens", metric, "tokens", legend=legend) as axes:
        label_as_counts(axes.xaxis)
        for (arm, _), scores in lines.items():
            tokens = sorted(scores)
            axes.plot(tokens, [scores[n] for n in tokens], ".-", color=colours[arm], linewidth=0.9)
        return as_svg(axes)


def dose_plot(
    lines: Sequence[Sweep], metrics: Sequence[str], runs: Sequence[RunResult]
) -> list[str]:
    """Return a panel per metric against one setting, with a dot per seed and lines of means."""
    by_arm, metrics = defaultdict(list), metrics[:MAX_PANELS]
    for run in runs:
        by_arm[run.arm_name].append(run.metrics)
    series: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for line in lines:
        scattered = len(set(line.cells)) == len(line.cells)
        for arm, value, cell in zip(line.arms, line.values, line.cells, strict=True):
            name = " ".join(filter(None, [line.group, "" if scattered else cell]))
            series[name or "all arms"].append((value, arm))
    # A line joins several arms, so its colour comes from a palette that no arm uses.
    colours = assign_colours([*series][:MAX_ARMS], ("Dark2", "tab20b"))
    setting, panels = lines[0].setting, list[str]()
    for metric in metrics:
        legend = None if panels else colours
        with panel(f"dose {setting} {metric}", metric, setting, height=2, legend=legend) as axes:
            if lines[0].logarithmic:
                axes.set_xscale("log")
                label_log_scale(axes.xaxis)
            axes.yaxis.set_major_locator(few_ticks(4))
            for name, colour in colours.items():
                found: dict[float, list[float]] = defaultdict(list)
                for value, arm in sorted(series[name]):
                    found[value] += [run[metric] for run in by_arm[arm] if metric in run]
                dots = [(value, score) for value, scores in found.items() for score in scores]
                means = [(value, fmean(scores)) for value, scores in found.items() if scores]
                axes.plot(*zip(*dots, strict=True), *["."] * bool(dots), color=colour, alpha=0.6)
                axes.plot(*zip(*means, strict=True), color=colour, linewidth=1)
            panels.append(as_svg(axes))
    return panels


def forest_plot(forest: Forest, label: str) -> list[str]:
    """Return the panels of a forest plot, all with the same rows and the same scale."""
    forest = dict(list(forest.items())[:MAX_ARMS])
    everything = [pair for own in forest.values() for pair in own]
    tasks = list(dict.fromkeys(row.metric for row, _ in everything))[:MAX_TASKS]
    names = [task.removesuffix("/accuracy") for task in tasks]
    names = [name if len(name) <= 42 else f"{name[:15]}…{name[-26:]}" for name in names]
    extent = [
        (end, 0)
        for row, size in everything
        for end in (row.verdict_low, row.verdict_high, size, row.margin, -(row.margin or 0))
        if end is not None and row.metric in tasks
    ]
    panels = []
    for title, own in forest.items():
        caption = ": ".join(filter(None, [title, label]))
        with row_panel(names, caption, 0.19) as axes:
            axes.update_datalim([(0, 0), *extent])
            for row, size in own:
                if size is not None and row.metric in tasks:
                    place, colour = tasks.index(row.metric), VERDICT_COLOURS[row.verdict]
                    _draw_interval(axes, place, row, 1.2)
                    fill = "white" if row.at_chance else colour
                    axes.plot(size, place, "o", color=colour, markerfacecolor=fill, markersize=4)
            panels.append(as_svg(axes))
    return panels
