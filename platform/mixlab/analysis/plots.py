"""The report's figures, as SVG text."""

import io
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib as mpl
from matplotlib.colors import Colormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mixlab.analysis.effects import Effect
from mixlab.settings import short

Curve = Sequence[Mapping[str, float]]

MAX_ARMS = 20
POINTS = 200
VERDICT_COLOURS = {"lower": "#0072b2", "higher": "#d55e00", "cannot tell": "#6b7280"}


@contextmanager
def style(salt: str) -> Iterator[None]:
    with mpl.rc_context(
        {
            "svg.fonttype": "none",
            "svg.hashsalt": salt,  # figures share a page, so their ids must differ
            "text.parse_math": False,  # a name with $ in it stays text
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    ):
        yield


def as_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return text.getvalue()[text.getvalue().index("<svg") :]


def effect_plot(effects: Sequence[Effect]) -> str:
    """One metric: each arm's mean difference, its interval, and every seed's pair."""
    effects = effects[:MAX_ARMS]
    with style(effects[0].metric):
        figure = Figure(figsize=(9, 0.8 + 0.4 * len(effects)), layout="constrained")
        axes = figure.subplots()
        axes.axvline(0, color="#111827", linewidth=0.8)
        for row, effect in enumerate(effects):
            colour = VERDICT_COLOURS[effect.verdict]
            pairs = list(effect.differences.values())
            axes.plot(pairs, [row + 0.22] * len(pairs), "|", color=colour, alpha=0.7)
            if effect.low is not None and effect.high is not None:
                axes.plot([effect.low, effect.high], [row, row], color=colour, linewidth=2)
            if effect.difference is not None:
                axes.plot(effect.difference, row, "o", color=colour)
        axes.set_yticks(range(len(effects)), [effect.arm for effect in effects])
        axes.set_ylim(len(effects) - 0.4, -0.6)
        axes.set_xlabel(f"{effects[0].metric}: difference from the baseline")
        return as_svg(figure)


def _thinned(curve: Curve, name: str) -> tuple[list[float], list[float]]:
    rows = [row for row in curve if math.isfinite(row.get(name, math.nan))]
    size = max(1, math.ceil(len(rows) / POINTS))
    bins = [rows[start : start + size] for start in range(0, len(rows), size)]
    return (
        [statistics.fmean(row["tokens"] for row in part) for part in bins],
        [statistics.fmean(row[name] for row in part) for part in bins],
    )


def curve_plot(curves: Sequence[tuple[str, Curve]]) -> str:
    """A panel for the loss, each source's loss and the gradient norm. Takes (arm, curve) pairs."""
    by_arm: dict[str, list[Curve]] = defaultdict(list)
    for arm, curve in curves:
        by_arm[arm].append(curve)
    sources = {name for _, curve in curves for row in curve for name in row if "/" in name}
    panels = ["loss", *sorted(sources), "grad_norm"]
    rows, legend_rows = math.ceil(len(panels) / 2), math.ceil(len(by_arm) / 2)
    with style("curves"):
        figure = Figure(figsize=(9, 2.7 * rows + 0.22 * legend_rows), layout="constrained")
        palette = legend(figure, list(by_arm))
        for number, name in enumerate(panels, 1):
            axes = figure.add_subplot(rows, 2, number, title=name, xlabel="tokens")
            axes.xaxis.set_major_locator(MaxNLocator(5))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda tokens, _: short(tokens)))
            for colour, seeds in enumerate(by_arm.values()):
                for curve in seeds:
                    x, y = _thinned(curve, name)
                    marker = "o" if len(x) == 1 else ""
                    axes.plot(x, y, color=palette(colour), linewidth=0.9, alpha=0.75, marker=marker)
                    spikes = [row for row in curve if name == "loss" and row["spike"]]
                    x, y = ([row[key] for row in spikes] for key in ("tokens", "loss"))
                    axes.plot(x, y, "x", color=palette(colour))
        return as_svg(figure)


def progress_plot(metric: str, lines: Mapping[tuple[str, int], Mapping[int, float]]) -> str:
    """Takes scores by tokens, for each arm and seed."""
    arms = list(dict.fromkeys(arm for arm, _ in lines))
    with style(f"{metric} by tokens"):
        figure = Figure(figsize=(9, 2.7 + 0.11 * len(arms)), layout="constrained")
        axes = figure.add_subplot(title=metric, xlabel="tokens")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda tokens, _: short(tokens)))
        palette = legend(figure, arms)
        for (arm, _), scores in lines.items():
            tokens, colour = sorted(scores), palette(arms.index(arm))
            axes.plot(tokens, [scores[n] for n in tokens], ".-", color=colour, linewidth=0.9)
        return as_svg(figure)


def legend(figure: Figure, arms: Sequence[str], markers: Sequence[str] = ()) -> Colormap:
    palette = mpl.colormaps["tab10" if len(arms) <= 10 else "tab20"]
    handles = [Line2D([], [], color=palette(colour)) for colour in range(len(arms))]
    for handle, marker in zip(handles, markers, strict=False):
        handle.set_marker(marker)
    figure.legend(handles, arms, loc="outside upper center", ncols=2, frameon=False)
    return palette
