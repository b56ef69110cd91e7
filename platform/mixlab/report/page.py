"""Renders a study's report as one self-contained HTML page without scripts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from jinja2 import Environment, PackageLoader, StrictUndefined

from mixlab.analysis.comparison import all_sweeps
from mixlab.analysis.design import Sweep
from mixlab.analysis.equal_tokens import tokens_at_metric
from mixlab.analysis.estimates import Estimate
from mixlab.analysis.metric_names import better_directions
from mixlab.analysis.results import Results, RunResult, task_results
from mixlab.evals.metrics import headline_metrics, parse_step_metric, principal_metrics, suites
from mixlab.lineage.results import read_scores
from mixlab.lineage.trained_runs import stored_curve
from mixlab.planning.plan import Plan
from mixlab.report.history_tables import history_tables
from mixlab.report.panels import MAX_ARMS, Colours, assign_colours
from mixlab.report.plan_tables import data_tables, model_tables
from mixlab.report.plots import (
    MAX_PANELS,
    RunCurve,
    curve_plot,
    dose_plot,
    effect_plot,
    forest_plot,
    progress_plot,
)
from mixlab.report.result_tables import comparison_tables, interval_note
from mixlab.report.scaling_plots import trend_plot
from mixlab.report.table import Table
from mixlab.report.task_report import Details, task_section
from mixlab.retry import with_retries
from mixlab.settings import format_count
from mixlab.storage.storage import DamagedError
from mixlab.train.metrics_log import with_source_names

MAX_SETTINGS = 8


def _doses(results: Results, sweeps: Sequence[Sweep]) -> dict[str, list[str]]:
    """Return the dose-response panels of each swept setting."""
    by_setting, metrics = defaultdict(list), principal_metrics(results.metrics)
    for line in sweeps if metrics else ():
        by_setting[line.setting].append(line)
    drawn = list(by_setting.items())[:MAX_SETTINGS]
    return {setting: dose_plot(lines, metrics, results.runs) for setting, lines in drawn}


def _forests(results: Results, sweeps: Sequence[Sweep]) -> dict[str, list[str]]:
    """Return forest plots by label: of slopes for arms in a sweep, and of effects for the rest."""
    tasks = {metric for own in suites(results.metrics).values() for metric in own}
    tasks = tasks or set(principal_metrics(results.metrics))
    sloped = {arm for line in sweeps for arm in line.arms}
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


def _curves(plan: Plan, runs: Sequence[RunResult]) -> Iterator[RunCurve]:
    """Yield the loss curves of these runs, skipping any that is missing or damaged."""
    planned = {run.name: run for run in plan.runs}
    for result in runs:
        run = planned[result.name]
        with suppress(DamagedError):
            if (made := plan.latest_training(run)) and (curve := stored_curve(made)):
                rows = with_source_names(curve, run.last.sources)
                yield RunCurve(result.arm_name, rows, result.status == "diverged")


def _progress(runs: Sequence[RunResult], metrics: Sequence[str], colours: Colours) -> list[str]:
    """Return a panel for each of these metrics that was also scored during training."""
    lines: dict[str, dict[tuple[str, int], dict[int, float]]] = defaultdict(dict)
    for run in runs:
        for metric, value in run.metrics.items():
            if (earlier := parse_step_metric(metric)) and earlier[0] in metrics:
                line = lines[earlier[0]].setdefault((run.arm_name, run.seed), {})
                line[tokens_at_metric(metric, run.tokens_at)] = value
    return [progress_plot(metric, own, colours) for metric, own in lines.items()]


def _task_facts(plan: Plan, task: str) -> Details:
    facts = defaultdict(list)
    for run in plan.runs:
        if (node := run.evals.get(f"{task}/*")) and node.key in plan.artifacts:
            facts[run.arm.name].append(plan.artifacts[node.key].facts)
    return facts


def _versions(plan: Plan) -> set[str]:
    trained = (plan.latest_training(run) for run in plan.runs if run.last.step.end)
    return {
        f"Trained by mixlab {origin['code_version']} with "
        f"{', '.join(f'{name} {number}' for name, number in origin['libraries'].items())}, "
        f"on {origin['hardware']['device']} ({origin['hardware']['processor']})."
        for origin in (made.origin for made in trained if made)
    }


def render_report(plan: Plan, results: Results) -> str:
    """Return the report's HTML."""
    arms = list(dict.fromkeys(run.arm_name for run in results.runs))
    drawn = [run for run in results.runs if run.arm_name in arms[:MAX_ARMS]]
    colours, curves = assign_colours(arms), list(_curves(plan, drawn))
    metrics = results.with_margins(headline_metrics(results.metrics))
    sweeps = all_sweeps(with_retries(read_scores)(results.id).points)
    tables = comparison_tables(results, readable=True)
    main = results.with_margins(principal_metrics(results.metrics))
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
        ladder=tables["trends"].where("Metric", main),
        ladder_plots=[
            trend_plot(own)
            for metric in main[:MAX_PANELS]
            if (own := [trend for trend in results.trends if trend.metric == metric])
        ],
        doses=_doses(results, sweeps),
        forests=_forests(results, sweeps),
        confounds=tables["confounds"],
        trends=[table for table in (*trends, tables["permutation-tests"]) if table.rows],
        effects=by_metric,
        intervals=interval_note(results),
        sensitivity=tables["sensitivity"].where("Metric", metrics),
        models=model_tables(plan),
        history=with_retries(history_tables)(results.id).values(),
        tasks=[
            task_section(t, _task_facts(plan, t.name), colours) for t in task_results(results.runs)
        ],
        curves=curve_plot(curves, colours) if curves else None,
        runs=_runs(results, main),
        directions=better_directions(results.metrics),
        progress=_progress(drawn, metrics, colours),
        data=[table for table in data_tables(plan) if table.rows],
        study_text=plan.study.text,
        versions=sorted(_versions(plan)),
    )
