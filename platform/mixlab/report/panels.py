"""Creates the matplotlib panels of the report's figures, with a shared size, style and legend.

A figure is a list of panels, and each panel is an SVG as wide as a phone's screen. The page puts as
many side by side as fit, so that their text is never scaled down.
"""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogFormatter, MaxNLocator

from mixlab.settings import format_count

Colours = Mapping[str, str]
"""Each line's colour, by its name in the legend."""

MAX_ARMS = 20
VERDICT_COLOURS = {
    "lower": "#0072b2",
    "higher": "#d55e00",
    "same": "#007a5a",
    "cannot tell": "#6b7280",
}
WIDTH = 4.0
PLOT_HEIGHT = 2.5
LINE_HEIGHT = 0.17
"""WIDTH, PLOT_HEIGHT and LINE_HEIGHT are in inches."""
LINE_LETTERS = 42

_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A name with $ in it stays text.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def assign_colours(names: Sequence[str], palettes: Sequence[str] = ("tab10", "tab20")) -> Colours:
    """Give each name a colour from the first palette, or the second if the first is too small."""
    few, many = (mpl.colormaps[name] for name in palettes)
    palette = few if len(names) <= few.N else many
    return {name: to_hex(palette(number % palette.N)) for number, name in enumerate(names)}


def wrap(text: str, letters: int = LINE_LETTERS) -> str:
    """Wrap text after a space or a sign such as `/` where possible, since names have few spaces."""
    lines = re.findall(rf".{{1,{letters}}}(?:$|(?<=[ ,(/_])|(?= ))|.{{{letters}}}", text)
    return "\n".join(line.strip() for line in lines)


def few_ticks(bins: int) -> MaxNLocator:
    return MaxNLocator(bins, steps=[1, 2, 2.5, 5, 10])


def _height(*texts: str) -> float:
    return LINE_HEIGHT * sum(len(text.splitlines()) for text in texts)


@contextmanager
def panel(
    name: str,
    title: str = "",
    xlabel: str = "",
    *,
    height: float = PLOT_HEIGHT,
    legend: Colours | None = None,
    markers: Sequence[str] = (),
) -> Iterator[Axes]:
    """Yield the axes of a panel that is tall enough for its title, label and legend.

    `name` must be unique in the page.
    """
    title, xlabel, legend = wrap(title), wrap(xlabel), legend or {}
    labels = [wrap(label) for label in legend]
    with mpl.rc_context(_STYLE | {"svg.hashsalt": name}):  # type: ignore[arg-type]
        size = (WIDTH, height + _height(title, xlabel, *labels))
        figure = Figure(figsize=size, layout="constrained")
        handles = [Line2D([], [], color=colour) for colour in legend.values()]
        for handle, marker in zip(handles, markers, strict=False):
            handle.set_marker(marker)
        if handles:
            figure.legend(
                handles, labels, loc="outside lower left", frameon=False, labelspacing=0.3
            )
        if title:  # It spans the panel, since long row names leave the axes narrow.
            figure.suptitle(title, fontsize=9)
        axes = figure.add_subplot(xlabel=xlabel)
        axes.xaxis.set_major_locator(few_ticks(5))
        yield axes


@contextmanager
def row_panel(rows: Sequence[str], title: str, least: float) -> Iterator[Axes]:
    """Yield axes with a line at zero and one row per name, each at least `least` inches high."""
    labels = [wrap(row, LINE_LETTERS // 2) for row in rows]
    each = max(least, *(0.03 + _height(label) for label in labels))
    with panel(title, title, height=0.45 + each * len(rows)) as axes:
        axes.axvline(0, color="#111827", linewidth=0.8)
        axes.set_yticks(range(len(rows)), labels)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.xaxis.set_major_locator(few_ticks(3))
        yield axes


def label_as_counts(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_count(value)))


def label_log_scale(axis: Axis) -> None:
    """Label a logarithmic axis with plain numbers, since math text is turned off."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(LogFormatter())


def as_svg(axes: Axes) -> str:
    text = io.StringIO()
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    cast(Figure, axes.figure).savefig(text, format="svg", metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]
