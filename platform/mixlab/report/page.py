"""Renders a study's report as one self-contained HTML page without scripts."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from mixlab.analysis.comparison import all_sweeps
from mixlab.analysis.design import DesignPoint
from mixlab.analysis.equal_tokens import tokens_at_metric
from mixlab.analysis.estimates import Estimate
from mixlab.analysis.metric_names import better_directions
from mixlab.analysis.results import Results, RunResult, task_results
from mixlab.evals.metrics import headline_metrics, parse_step_metric, principal_metrics, suites
from mixlab.report.panels import MAX_ARMS, assign_colours
from mixlab.report.plots import (
    Curve,
    RunCurve,
    curve_plot,
    dose_plot,
    effect_plot,
    forest_plot,
    progress_plot,
)
from mixlab.report.result_tables import comparison_tables
from mixlab.report.table import Table
from mixlab.report.task_report import Details, task_section
from mixlab.settings import format_count

MAX_SETTINGS = 8


def _doses(results: Results, points: Sequence[DesignPoint]) -> dict[str, list[str]]:
    """Return the dose-response panels of each swept setting."""
    by_setting, metrics = defaultdict(list), principal_metrics(results.metrics)
    for line in all_sweeps(points) if metrics else ():
        by_setting[line.setting].append(line)
    drawn = list(by_setting.items())[:MAX_SETTINGS]
    return {setting: dose_plot(lines, metrics, results.runs) for setting, lines in drawn}


def _forests(results: Results, points: Sequence[DesignPoint]) -> dict[str, list[str]]:
    """Return forest plots by label: of slopes for arms in a sweep, and of effects for the rest."""
    tasks = {metric for own in suites(results.metrics).values() for metric in own}
    tasks = tasks or set(principal_metrics(results.metrics))
    sloped = {arm for line in all_sweeps(points) for arm in line.arms}
    forests: dict[str, dict[str, list[tuple[Estimate, float | None]]]] = defaultdict(dict)
    for slope in (slope for slope in results.slopes if slope.metric in tasks):
        columns = forests[f"slope on {slope.term}"]
        columns.setdefault(slope.arm or "", []).append((slope, slope.slope))
    for effect in (e for e in results.effects if e.metric in tasks and e.arm not in sloped):
        columns = forests["difference from the baseline"]
        columns.setdefault(effect.arm, []).append((effect, effect.difference))
    drawn = list(forests.items())[:MAX_SETTINGS]
    return {label: forest_plot(forest, label) for label, forest in drawn}


def _runs(results: Results, metrics: Sequence[str]) -> Table:
    rows = [
        [
            *(run.name, run.status),
            ", ".join(f"{source} {format_count(n)}" for source, n in run.tokens.items() if n),
            *(run.metrics.get(metric, "none") for metric in metrics),
            run.id,
        ]
        for run in results.runs
    ]
    return Table("Runs", "", ["Run", "Status", "Tokens", *(f">{m}" for m in metrics), "Id"], rows)


def render_report(
    results: Results,
    study_text: str,
    versions: list[str],
    curve_of: Callable[[RunResult], Curve],
    data: Sequence[Table],
    details: Mapping[str, Details],
    models: Sequence[Table],
    points: Sequence[DesignPoint],
    history: Mapping[str, Table],
) -> str:
    arms = list(dict.fromkeys(run.arm_name for run in results.runs))
    drawn = [run for run in results.runs if run.arm_name in arms[:MAX_ARMS]]
    colours = assign_colours(arms)
    curves = [
        RunCurve(run.arm_name, curve, run.status == "diverged")
        for run in drawn
        if (curve := curve_of(run))
    ]
    metrics = headline_metrics(results.metrics)
    progress: dict[str, dict[tuple[str, int], dict[int, float]]] = {}
    for run in drawn:
        for metric, value in run.metrics.items():
            if (earlier := parse_step_metric(metric)) and earlier[0] in metrics:
                lines = progress.setdefault(earlier[0], {})
                lines.setdefault((run.arm_name, run.seed), {})[
                    tokens_at_metric(metric, run.tokens_at)
                ] = value
    tables, main = comparison_tables(results, readable=True), principal_metrics(results.metrics)
    by_metric = {
        metric: (
            tables["effects"].where("Metric", [metric]).without("Metric"),
            metric in main and effect_plot(effects),
        )
        for metric in metrics
        if (effects := [effect for effect in results.effects if effect.metric == metric])
    }
    trends = [tables[name].where("Metric", main) for name in ("slopes", "grid", "decisions")]
    templates = Environment(
        loader=PackageLoader("mixlab.report", "."), autoescape=True, undefined=StrictUndefined
    )
    return templates.get_template("report.html.jinja").render(
        results=results,
        arms=len(arms),
        max_arms=MAX_ARMS,
        doses=_doses(results, points),
        forests=_forests(results, points),
        confounds=tables["confounds"],
        trends=[table for table in (*trends, tables["permutation-tests"]) if table.rows],
        effects=by_metric,
        models=models,
        history=[table for table in history.values() if table.rows],
        tasks=[
            task_section(t, details.get(t.name, {}), colours) for t in task_results(results.runs)
        ],
        curves=curve_plot(curves, colours) if curves else None,
        runs=_runs(results, main),
        directions=better_directions(results.metrics),
        progress=[progress_plot(metric, lines, colours) for metric, lines in progress.items()],
        data=[table for table in data if table.rows],
        study_text=study_text,
        versions=versions,
    )
