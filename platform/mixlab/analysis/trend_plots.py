"""The figures that the report opens with: dose against response, and a forest of tasks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from mixlab.analysis.estimates import Estimate
from mixlab.analysis.plots import MAX_ARMS, VERDICT_COLOURS, as_svg, legend, style
from mixlab.analysis.points import Line
from mixlab.analysis.results import RunResult

MAX_PANELS = 30
MAX_TASKS = 150
MAX_COLUMNS = 4

Forest = Mapping[str, Sequence[tuple[Estimate, float | None]]]
"""By a column's title, each task's estimate with its size."""


def dose_plot(lines: Sequence[Line], metrics: Sequence[str], runs: Sequence[RunResult]) -> str:
    """Of one setting: a panel for each metric, a dot for each seed, and lines through the means."""
    by_arm, metrics = defaultdict(list), metrics[:MAX_PANELS]
    for run in runs:
        by_arm[run.arm_name].append(run.metrics)
    series: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for line in lines:
        scattered = len(set(line.cells)) == len(line.cells)
        for arm, value, cell in zip(line.arms, line.values, line.cells, strict=True):
            name = " ".join(filter(None, [line.group, "" if scattered else cell]))
            series[name or "all arms"].append((value, arm))
    names, across = list(series)[:MAX_ARMS], min(3, len(metrics))
    down = math.ceil(len(metrics) / across)
    with style(f"dose {lines[0].setting}"):
        figure = Figure(figsize=(9, 0.6 + 2.1 * down + 0.11 * len(names)), layout="constrained")
        palette = legend(figure, names)
        figure.supxlabel(lines[0].setting, fontsize=9)
        for number, metric in enumerate(metrics, 1):
            axes = figure.add_subplot(down, across, number)
            axes.set_title(metric, fontsize=9)
            axes.set_xscale("log" if lines[0].logarithmic else "linear")
            if lines[0].logarithmic:  # whose usual labels need the math text that is turned off
                axes.xaxis.set_major_formatter("{x:g}")
                axes.xaxis.set_minor_formatter(LogFormatter())
            axes.yaxis.set_major_locator(MaxNLocator(4))
            for colour, name in enumerate(names):
                found: dict[float, list[float]] = defaultdict(list)
                for value, arm in sorted(series[name]):
                    found[value] += [run[metric] for run in by_arm[arm] if metric in run]
                dots = [(value, score) for value, scores in found.items() for score in scores]
                means = [(value, fmean(scores)) for value, scores in found.items() if scores]
                axes.plot(
                    *zip(*dots, strict=True), *["."] * bool(dots), color=palette(colour), alpha=0.6
                )
                axes.plot(*zip(*means, strict=True), color=palette(colour), linewidth=1)
        return as_svg(figure)


def forest_plot(columns: Forest, label: str) -> str:
    columns = dict(list(columns.items())[:MAX_COLUMNS])
    tasks = list(dict.fromkeys(row.metric for own in columns.values() for row, _ in own))[
        :MAX_TASKS
    ]
    with style(f"forest {label}"):
        figure = Figure(figsize=(9, 1.1 + 0.19 * len(tasks)), layout="constrained")
        figure.supxlabel(label, fontsize=9)
        panels = figure.subplots(1, len(columns), sharex=True, sharey=True, squeeze=False)[0]
        for axes, (title, own) in zip(panels, columns.items(), strict=True):
            axes.set_title(title.replace(" ", "\n") if len(columns) > 2 else title, fontsize=9)
            axes.axvline(0, color="#111827", linewidth=0.8)
            axes.xaxis.set_major_locator(MaxNLocator(4))
            for row, size in own:
                if size is not None and row.metric in tasks:
                    place, colour = tasks.index(row.metric), VERDICT_COLOURS[row.verdict]
                    if row.low is not None and row.high is not None:
                        axes.plot([row.low, row.high], [place, place], color=colour, linewidth=1.2)
                    fill = "white" if row.at_chance else colour
                    axes.plot(size, place, "o", color=colour, markerfacecolor=fill, markersize=4)
        names = [task.removesuffix("/accuracy") for task in tasks]
        names = [name if len(name) <= 52 else f"{name[:20]}…{name[-31:]}" for name in names]
        panels[0].set_yticks(range(len(tasks)), names, fontsize=8)
        panels[0].set_ylim(len(tasks) - 0.4, -0.6)
        return as_svg(figure)
