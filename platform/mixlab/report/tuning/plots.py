"""Plots an arm's validation scores against each setting that it tuned."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.axes import Axes

from mixlab.analysis.design import as_number, format_setting
from mixlab.analysis.tuning import Trial, TunedRange, Tuning
from mixlab.report.panels import (
    GREY,
    INK,
    Panel,
    PlotStyle,
    few_ticks,
    label_log_scale,
    limit_to_stable,
    mark_beyond,
    panel,
    panel_of,
    wrap,
)
from mixlab.report.tuning.tables import format_fraction, is_winner, tuned_paths

MAX_SETTINGS = 8
_RUNG_MARKERS = "sDphP"
_WINNER = {"marker": "*", "markersize": 13, "markeredgecolor": INK, "markeredgewidth": 0.7}
_DIVERGED = {"marker": "x", "markersize": 6, "color": "#b91c1c"}

Look = dict[str, Any]


def _looks(tuning: Tuning, colour: str) -> dict[str, Look]:
    """Return the look of each kind of trial that there is, by its name in the legend."""
    looks = {"winner": _WINNER | {"color": colour}} if tuning.chosen is not None else {}
    lengths = sorted({t.fraction for t in tuning.trials if t.score is not None}, reverse=True)
    markers = itertools.cycle(_RUNG_MARKERS)
    for fraction in lengths:
        look: Look = {"marker": "o", "color": colour}
        if fraction < 1:
            look = {"marker": next(markers), "color": GREY, "markerfacecolor": "none"}
        looks[_length_name(fraction)] = look | {"markersize": 5}
    if any(trial.status == "diverged" for trial in tuning.trials):
        looks["diverged"] = _DIVERGED
    return {name: look | {"linestyle": "none"} for name, look in looks.items()}


def _length_name(fraction: float) -> str:
    return (
        f"stopped at {format_fraction(fraction)} of the tokens" if fraction < 1 else "full length"
    )


def _set_up_x(axes: Axes, values: Sequence[Any], span: TunedRange) -> Callable[[Any], Any]:
    """Scale the axis of a setting, and return the function that places its values."""
    if any(as_number(value) is None for value in (*values, *(span.choices or ()))):
        names = list(dict.fromkeys(map(format_setting, (*(span.choices or ()), *values))))
        axes.set_xticks(range(len(names)), [wrap(n, max(4, 40 // len(names))) for n in names])
        axes.set_xlim(-0.5, len(names) - 0.5)
        return lambda value: names.index(format_setting(value))
    if span.log and all((as_number(value) or 0) > 0 for value in values):
        axes.set_xscale("log")
        label_log_scale(axes.xaxis)
    for end in (span.low, span.high):
        if end is not None:
            axes.axvline(end, color=GREY, linewidth=0.8, linestyle=":")
    return as_number


def _near_the_best(tuning: Tuning) -> list[float]:
    """Return the better three quarters of each length's scores, which the axis must show well."""
    by_length: dict[float, list[float]] = {}
    for trial in tuning.ranking:
        if trial.score is not None:
            by_length.setdefault(trial.fraction, []).append(trial.score)
    return [score for own in by_length.values() for score in own[: len(own) - len(own) // 4]]


def _draw_trial(axes: Axes, x: float, trial: Trial, look: Look) -> None:
    if trial.score is None:
        axes.update_datalim([(x, 1)], updatey=False)
        axes.plot(x, 1, transform=axes.get_xaxis_transform(), clip_on=False, **look)
    elif not mark_beyond(axes, "y", x, trial.score, look["color"]):
        axes.plot(x, trial.score, **look)


def trial_plots(tuning: Tuning, style: PlotStyle) -> list[Panel]:
    """Return a panel for each tuned setting, with a mark for each trial that has ended."""
    winner = tuning.arm_name
    looks = _looks(tuning, style.colour(winner) if winner and winner in style.variants else INK)
    ended = [t for t in tuning.ranking if t.score is not None or t.status == "diverged"]
    scores = [trial.score for trial in ended if trial.score is not None]
    title = f"{style.labels.get(winner or '', tuning.arm)}: validation {style.label(tuning.metric)}"
    panels: list[Panel] = []
    for path in tuned_paths(tuning)[:MAX_SETTINGS]:
        if not (trials := [trial for trial in ended if path in trial.values]):
            continue
        has_legend = style.standalone or not panels
        with panel(
            *(f"trials {tuning.arm} {path}", title, style.label(path)),
            height=2.2,
            legend={name: look["color"] for name, look in looks.items()} if has_legend else None,
            looks=[*looks.values()],
        ) as axes:
            values = [trial.values[path] for trial in trials]
            place = _set_up_x(axes, values, tuning.ranges.get(path, TunedRange()))
            axes.yaxis.set_major_locator(few_ticks(4))
            axes.margins(y=0.12)
            limit_to_stable(axes, "y", _near_the_best(tuning), scores)
            for trial in reversed(trials):  # The best are drawn on top.
                kind = "diverged" if trial.score is None else _length_name(trial.fraction)
                look = looks["winner" if is_winner(trial, tuning) else kind]
                _draw_trial(axes, place(trial.values[path]), trial, look)
            panels.append(panel_of(axes))
    return panels
