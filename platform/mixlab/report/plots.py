"""The report's figures of effects, loss curves and scores along the way, as panels of SVG text."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes

from mixlab.analysis.effects import Effect
from mixlab.report.panels import (
    MAX_ARMS,
    VERDICT_COLOURS,
    Colours,
    as_svg,
    label_as_counts,
    label_log_scale,
    panel,
    row_panel,
)

Curve = Sequence[Mapping[str, float]]

POINTS = 200
MAX_RISE = 3
"""A loss of more than this many times a curve's first does not set the axis."""


class RunCurve(NamedTuple):
    arm: str
    rows: Curve
    diverged: bool


def effect_plot(effects: Sequence[Effect]) -> str:
    """One metric: each arm's mean difference, its interval, and every seed's pair."""
    effects, label = effects[:MAX_ARMS], f"{effects[0].metric}: difference from the baseline"
    with row_panel([effect.arm for effect in effects], label, 0.36) as axes:
        for row, effect in enumerate(effects):
            colour = VERDICT_COLOURS[effect.verdict]
            pairs = list(effect.differences.values())
            axes.plot(pairs, [row + 0.22] * len(pairs), "|", color=colour, alpha=0.7)
            if effect.low is not None and effect.high is not None:
                axes.plot([effect.low, effect.high], [row, row], color=colour, linewidth=2)
            if effect.difference is not None:
                axes.plot(effect.difference, row, "o", color=colour)
        return as_svg(axes)


def _thinned(curve: Curve, name: str) -> tuple[list[float], list[float]]:
    rows = [row for row in curve if math.isfinite(row.get(name, math.nan))]
    size = max(1, math.ceil(len(rows) / POINTS))
    bins = [rows[start : start + size] for start in range(0, len(rows), size)]
    return (
        [statistics.fmean(row["tokens"] for row in part) for part in bins],
        [statistics.fmean(row[name] for row in part) for part in bins],
    )


def _fit_to_sound_runs(axes: Axes, name: str, curves: Sequence[RunCurve]) -> None:
    """A run that blew up leaves the panel, instead of flattening all the others."""
    values: list[float] = []
    for curve in [curve for curve in curves if not curve.diverged] or curves:
        first = next((row[name] for row in curve.rows if name in row), math.nan)
        most = math.inf if name == "grad_norm" else MAX_RISE * first
        values += (value for value in _thinned(curve.rows, name)[1] if 0 < value <= most)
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
        _fit_to_sound_runs(axes, name, curves)
        for arm, rows, _ in curves:
            x, y = _thinned(rows, name)
            marker = "o" if len(x) == 1 else ""
            axes.plot(x, y, color=colours[arm], linewidth=0.9, alpha=0.75, marker=marker)
            spikes = [row for row in rows if name == "loss" and row["spike"]]
            top = math.inf if axes.get_autoscaley_on() else axes.get_ylim()[1]
            x, y = [row["tokens"] for row in spikes], [min(row["loss"], top) for row in spikes]
            if spikes:
                axes.plot(x, y, "x", color=colours[arm], clip_on=False)
        return as_svg(axes)


def curve_plot(curves: Sequence[RunCurve], colours: Colours) -> list[str]:
    """A panel for the loss, each source's loss and the gradient norm."""
    sources = {name for curve in curves for row in curve.rows for name in row if "/" in name}
    return [_curve_panel(name, curves, colours) for name in ("loss", *sorted(sources), "grad_norm")]


def progress_plot(
    metric: str, lines: Mapping[tuple[str, int], Mapping[int, float]], colours: Colours
) -> str:
    """Takes scores by tokens, for each arm and seed."""
    legend = {arm: colours[arm] for arm, _ in lines}
    with panel(f"{metric} by tokens", metric, "tokens", legend=legend) as axes:
        label_as_counts(axes.xaxis)
        for (arm, _), scores in lines.items():
            tokens = sorted(scores)
            axes.plot(tokens, [scores[n] for n in tokens], ".-", color=colours[arm], linewidth=0.9)
        return as_svg(axes)
