"""One self-contained HTML page for a study: no scripts, and nothing to fetch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from mixlab.analysis.plots import MAX_ARMS, Curve, curve_plot, effect_plot, progress_plot
from mixlab.analysis.results import Results, RunResult, interval
from mixlab.evals.settings import along_the_way
from mixlab.settings import short


class Table(NamedTuple):
    title: str
    note: str
    columns: Sequence[str]
    """A name that starts with > makes a column of numbers."""
    rows: Sequence[Sequence[str]]


def render_report(
    results: Results,
    study_text: str,
    versions: list[str],
    curve_of: Callable[[RunResult], Curve],
    data: Sequence[Table],
) -> str:
    arms = list(dict.fromkeys(run.arm_name for run in results.runs))
    drawn = [run for run in results.runs if run.arm_name in arms[:MAX_ARMS]]
    curves = [(run.arm_name, curve) for run in drawn if (curve := curve_of(run))]
    metrics = [metric for metric in results.metrics if not along_the_way(metric)]
    progress: dict[str, dict[tuple[str, int], dict[int, float]]] = {}
    for run in drawn:
        for metric, value in run.metrics.items():
            if earlier := along_the_way(metric):
                lines = progress.setdefault(earlier[0], {})
                lines.setdefault((run.arm_name, run.seed), {})[earlier[1]] = value
    by_metric = {
        metric: effects
        for metric in metrics
        if (effects := [effect for effect in results.effects if effect.metric == metric])
    }
    templates = Environment(
        loader=PackageLoader("mixlab.analysis", "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters |= {"short": short, "interval": interval}
    return templates.get_template("report.html.jinja").render(
        results=results,
        arms=len(arms),
        max_arms=MAX_ARMS,
        effects=[(metric, rows, effect_plot(rows)) for metric, rows in by_metric.items()],
        curves=curve_plot(curves) if curves else None,
        metrics=metrics,
        progress=[progress_plot(metric, lines) for metric, lines in progress.items()],
        data=[table for table in data if table.rows],
        study_text=study_text,
        versions=versions,
    )
