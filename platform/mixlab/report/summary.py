"""A study's findings as Markdown, in which users' names stay text."""

from collections.abc import Iterable, Mapping, Sequence

from mixlab.analysis.effects import Effect
from mixlab.analysis.estimates import format_interval, format_signed, verdict_with_remarks
from mixlab.analysis.metric_names import better_directions
from mixlab.analysis.results import Results, Status
from mixlab.evals.metrics import headline_metrics
from mixlab.report.export import as_markdown, escape_markdown
from mixlab.report.table import Table

_ESTIMATE = ("difference", "95% interval", "verdict")
MAX_ROWS = 200
MAX_ARM_ROWS = 12  # MLflow cuts a run's description at a few thousand characters


def _table(heading: list[str], rows: Iterable[list[str]], limit: int = MAX_ROWS) -> str:
    rows = list(rows)
    table = as_markdown(Table("", "", heading, rows[:limit])).rstrip()
    return table + ("\n\nThe report has the rest." if len(rows) > limit else "")


def _estimate(effect: Effect) -> list[str]:
    return [format_signed(effect.difference), format_interval(effect), verdict_with_remarks(effect)]


def arm_summary(
    statuses: Sequence[Status], effects: Sequence[Effect], metrics: Sequence[str]
) -> str:
    """Takes the status of each of the arm's seeds, its effects, and all of the study's metrics."""
    parts = [
        f"{statuses.count(status)} of {len(statuses)} seed(s) {status}."
        for status in dict.fromkeys(statuses)
        if status != "finished"
    ]
    if effects:
        main = set(headline_metrics(metrics))
        rows = ([effect.metric, *_estimate(effect)] for effect in effects if effect.metric in main)
        parts += [
            escape_markdown(f"Against {effects[0].baseline}. {better_directions(metrics)}"),
            _table(["metric", *_ESTIMATE], rows, MAX_ARM_ROWS),
        ]
    return "\n\n".join(parts)


def study_summary(results: Results, links: Mapping[str, str]) -> str:
    parts = [
        f"### Study {escape_markdown(results.name)}, revision {results.revision}: {results.status}",
        " · ".join([*(f"[{label}]({url})" for label, url in links.items()), f"id `{results.id}`"]),
    ]
    metrics = dict.fromkeys(headline_metrics(results.metrics))
    parts += map(escape_markdown, results.findings)
    if results.effects:
        rows = (
            [effect.metric, effect.arm, effect.baseline, *_estimate(effect)]
            for effect in results.effects
            if effect.metric in metrics
        )
        directions = better_directions(results.metrics)
        parts.append(escape_markdown(f"A difference is the arm less its baseline. {directions}"))
        parts.append(_table(["metric", "arm", "baseline", *_ESTIMATE], rows))
    elif results.runs:
        rows = (
            [
                run.name,
                run.id,
                *(f"{run.metrics[m]:.4f}" if m in run.metrics else "" for m in metrics),
            ]
            for run in results.runs
        )
        parts.append(_table(["run", "id", *metrics], rows))
    return "\n\n".join([*parts, *map(escape_markdown, results.notes[:MAX_ROWS])])
