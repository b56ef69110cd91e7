"""Summarizes a study or one of its arms in Markdown, for Prefect and MLflow."""

from collections.abc import Mapping, Sequence

from mixlab.analysis.comparison import Comparison
from mixlab.analysis.effects import Effect
from mixlab.analysis.metric_names import better_directions
from mixlab.analysis.results import Results, Status
from mixlab.evals.metrics import headline_metrics, parse_step_metric
from mixlab.report.export import as_markdown, escape_markdown
from mixlab.report.result_tables import brief_tables, interval_note
from mixlab.report.table import Table
from mixlab.report.tuning.tables import brief_rankings

MAX_ROWS = 200
MAX_TUNED_ARMS = 20
MAX_ARM_ROWS = 12  # MLflow cuts a run's description at a few thousand characters


def _markdown(table: Table, limit: int = MAX_ROWS) -> str:
    text = as_markdown(table._replace(rows=table.rows[:limit])).rstrip()
    return text + ("\n\nThe report has the rest." if len(table.rows) > limit else "")


def arm_summary(
    statuses: Sequence[Status], effects: Sequence[Effect], metrics: Sequence[str]
) -> str:
    """Summarize an arm, given each seed's status, its effects, and all of the study's metrics."""
    parts = [
        f"{statuses.count(status)} of {len(statuses)} seed(s) {status}."
        for status in dict.fromkeys(statuses)
        if status != "finished"
    ]
    if effects:
        with_margin = (e.metric for e in effects if e.margin and not parse_step_metric(e.metric))
        shown = [*headline_metrics(metrics), *with_margin]
        table = brief_tables(Comparison(effects=[*effects]), shown)["effects"]
        parts += [
            escape_markdown(f"Against {effects[0].baseline}. {better_directions(metrics)}"),
            _markdown(table.without("arm").without("baseline"), MAX_ARM_ROWS),
        ]
    return "\n\n".join(parts)


def study_summary(results: Results, links: Mapping[str, str]) -> str:
    """Summarize a study's findings, its effects or else its runs, and its trials."""
    parts = [
        f"### Study {escape_markdown(results.name)}, revision {results.revision}: {results.status}",
        " · ".join([*(f"[{label}]({url})" for label, url in links.items()), f"id `{results.id}`"]),
    ]
    metrics = results.with_margins(headline_metrics(results.metrics))
    parts += map(escape_markdown, results.findings)
    if results.effects:
        directions = better_directions(results.metrics)
        parts.append(escape_markdown(f"A difference is the arm minus its baseline. {directions}"))
        parts.append(_markdown(brief_tables(results, metrics)["effects"]))
        parts.append(escape_markdown(interval_note(results)))
    elif results.runs:
        rows = [[run.name, run.id, *map(run.metrics.get, metrics)] for run in results.runs]
        parts.append(_markdown(Table("", "", ["run", "id", *metrics], rows)))
    for table in (table for table in brief_rankings(results.tuning[:MAX_TUNED_ARMS]) if table.rows):
        title, note = map(escape_markdown, (table.title, table.note))
        parts += [f"#### {title}", _markdown(table), note]
    return "\n\n".join([*parts, *map(escape_markdown, results.notes[:MAX_ROWS])])
