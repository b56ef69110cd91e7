"""One self-contained HTML page for a study: no scripts, and nothing to fetch."""

from collections.abc import Callable

from jinja2 import Environment, PackageLoader, StrictUndefined

from mixlab.analysis.plots import MAX_ARMS, Curve, curve_plot, effect_plot
from mixlab.analysis.results import Results, RunResult, interval
from mixlab.settings import short


def render_report(
    results: Results, study_text: str, versions: list[str], curve_of: Callable[[RunResult], Curve]
) -> str:
    arms = list(dict.fromkeys(run.arm_name for run in results.runs))
    drawn = [run for run in results.runs if run.arm_name in arms[:MAX_ARMS]]
    curves = [(run.arm_name, curve) for run in drawn if (curve := curve_of(run))]
    by_metric = {
        metric: effects
        for metric in results.metrics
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
        study_text=study_text,
        versions=versions,
    )
