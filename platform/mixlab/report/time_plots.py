"""Plots scores against the seconds of training, for runs that trained on the same hardware."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from mixlab.analysis.results import RunResult
from mixlab.evals.metrics import parse_step_metric
from mixlab.lineage.db.tables import RunRow
from mixlab.lineage.overview.run_time import seconds_until
from mixlab.lineage.scores import StudyScores
from mixlab.report.panels import (
    Panel,
    PlotStyle,
    few_ticks,
    label_log_scale,
    limit_to_stable,
    mark_beyond,
    panel,
    panel_of,
)
from mixlab.report.plots import WIDE_SWEEP

MAX_METRICS = 6
MAX_KINDS = 4
"""The most kinds of hardware that get panels."""

Line = Sequence[tuple[float, float]]
"""A run's seconds and score at each scored checkpoint, ending with the final model."""


def _line(run: RunResult, row: RunRow, metric: str) -> Line:
    names = [name for name in run.metrics if (parse_step_metric(name) or (name,))[0] == metric]
    return sorted((seconds_until(row, name), run.metrics[name]) for name in names)


def _time_panel(
    metric: str, hardware: str, lines: Mapping[tuple[str, int], Line], style: PlotStyle, first: bool
) -> Panel:
    legend = style.legend((arm for arm, _ in lines), first=first)
    label = "seconds of training" + f" on {hardware}" * style.standalone
    looks = [{"marker": "o", "markersize": 4, "linewidth": 0.9}] * len(legend)
    with panel(f"time {metric}", style.label(metric), label, legend=legend, looks=looks) as axes:
        ends = [line[-1][0] for line in lines.values()]
        if is_wide := WIDE_SWEEP * min(ends) <= max(ends):
            axes.set_xscale("log")
            label_log_scale(axes.xaxis)
        axes.yaxis.set_major_locator(few_ticks(4))
        scores = {run: [score for _, score in line] for run, line in lines.items()}
        stable = [y for run, own in scores.items() if run not in style.unstable_runs for y in own]
        limit_to_stable(axes, "y", stable, [y for own in scores.values() for y in own])
        for (arm, _), line in lines.items():
            colour = style.colour(arm)
            axes.plot(*zip(*line, strict=True), ".-", color=colour, linewidth=0.9, markersize=3)
            if not mark_beyond(axes, "y", *line[-1], colour):
                axes.plot(*line[-1], "o", color=colour, markersize=5, alpha=0.8)
        if not is_wide:  # An axis that started elsewhere would make jitter look like a difference.
            axes.set_xlim(0, 1.08 * max(ends))
        return panel_of(axes)


def time_plots(
    runs: Sequence[RunResult], study: StudyScores, metrics: Sequence[str], style: PlotStyle
) -> dict[str, list[Panel]]:
    """Return a panel per metric for each kind of hardware on which several arms trained."""
    rows = {(row.arm_name, row.seed): row for own in study.runs.values() for row in own}
    by_hardware: dict[str, dict[tuple[str, int], RunResult]] = defaultdict(dict)
    for run in runs:
        if run.hardware and run.status != "diverged":
            by_hardware[run.hardware][run.arm_name, run.seed] = run
    plots: dict[str, list[Panel]] = {}
    for hardware, own in by_hardware.items():
        for metric in metrics[:MAX_METRICS] if len(plots) < MAX_KINDS else ():
            lines = {k: _line(r, rows[k], metric) for k, r in own.items() if metric in r.metrics}
            if len({arm for arm, _ in lines}) > 1:
                panels = plots.setdefault(hardware, [])
                panels.append(_time_panel(metric, hardware, lines, style, first=not panels))
    return plots
