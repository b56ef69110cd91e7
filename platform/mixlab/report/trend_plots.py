"""The figures that the report opens with: dose against response, and a forest of tasks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from mixlab.analysis.design import Sweep
from mixlab.analysis.estimates import Estimate
from mixlab.analysis.results import RunResult
from mixlab.report.panels import (
    MAX_ARMS,
    VERDICT_COLOURS,
    as_svg,
    assign_colours,
    few_ticks,
    label_log_scale,
    panel,
    row_panel,
)

MAX_PANELS = 30
MAX_TASKS = 150

Forest = Mapping[str, Sequence[tuple[Estimate, float | None]]]
"""By a panel's title, each task's estimate with its size."""


def dose_plot(
    lines: Sequence[Sweep], metrics: Sequence[str], runs: Sequence[RunResult]
) -> list[str]:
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
    # A line joins several arms, so it takes the colour of none.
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
    """The panels have the same rows and the same scale."""
    forest = dict(list(forest.items())[:MAX_ARMS])
    everything = [pair for own in forest.values() for pair in own]
    tasks = list(dict.fromkeys(row.metric for row, _ in everything))[:MAX_TASKS]
    names = [task.removesuffix("/accuracy") for task in tasks]
    names = [name if len(name) <= 42 else f"{name[:15]}…{name[-26:]}" for name in names]
    extent = [
        (end, 0)
        for row, size in everything
        for end in (row.low, row.high, size)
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
                    if row.low is not None and row.high is not None:
                        axes.plot([row.low, row.high], [place, place], color=colour, linewidth=1.2)
                    fill = "white" if row.at_chance else colour
                    axes.plot(size, place, "o", color=colour, markerfacecolor=fill, markersize=4)
            panels.append(as_svg(axes))
    return panels
