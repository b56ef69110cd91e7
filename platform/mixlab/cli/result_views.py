"""Prints a study's scores, their statistics and mixture suggestions as text."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table
from rich.text import Text

from mixlab.cli.views import new_table, printable, say
from mixlab.evals.metrics import principal_metrics
from mixlab.report.table import format_cell

if TYPE_CHECKING:
    from mixlab.analysis.comparison import Comparison
    from mixlab.analysis.mixture_search import Suggestion
    from mixlab.analysis.results import Results

MAX_METRICS = 6
_STYLES = {"lower": "bold blue", "higher": "bold dark_orange", "cannot tell": "dim"}


def _runs(runs: list[dict[str, Any]]) -> Table:
    metrics = principal_metrics(metric for run in runs for metric in run["metrics"])[:MAX_METRICS]
    table = new_table("run", "id", "status", *(f">{metric}" for metric in metrics))
    for run in runs:
        scores = (format_cell(run["metrics"].get(metric)) for metric in metrics)
        status = Text(run["status"], style="" if run["status"] == "finished" else "bold red")
        table.add_row(run["name"], run["id"][:8], status, *scores)
    return table


def _statistics(found: "Comparison", metrics: Sequence[str]) -> None:
    from mixlab.report.result_tables import brief_tables

    effects, *trends = brief_tables(found, metrics).values()
    tables = {}
    for name in dict.fromkeys(effect.baseline for effect in found.effects):
        own = effects.where("baseline", [name]).without("baseline")
        tables[f"Effects against {name}, paired by seed"] = own
    for title, table in (tables | {each.title: each.without_blanks() for each in trends}).items():
        shown = new_table(*table.columns)
        for *cells, verdict in table.texts:
            style = _STYLES[verdict.partition(" (")[0]]
            shown.add_row(*map(printable, cells), Text(verdict, style=style))
        if table.rows:
            say(f"\n{printable(title)}\n", shown)
    say(
        *(["\nFindings\n"] if found.findings else []),
        *(f"- {printable(f)}" for f in found.findings),
    )


def results(found: "Results") -> None:
    runs, metrics = _runs([dict(run) for run in found.runs]), principal_metrics(found.metrics)
    say(f"{found.name}, revision {found.revision}: {found.status}\n", runs)
    _statistics(found, metrics[:MAX_METRICS])
    say("", *found.notes)
    if more := metrics[MAX_METRICS:]:
        say(f"The report and --json have the tables of {len(more)} more metric(s).")
    if found.report:
        say(f"Report: {found.report}")


def comparison(found: "Comparison") -> None:
    _statistics(found, principal_metrics(effect.metric for effect in found.effects))
    tests = new_table("slopes together", ">tasks", ">p of mean", ">p of variance", ">p of quartile")
    for test in found.permutation_tests:
        values = (
            format_cell(each.p_value) for each in (test.mean, test.variance, test.upper_quartile)
        )
        name = f"{test.suite}: {test.arm or ''} {test.setting}"
        tests.add_row(printable(" ".join(name.split())), str(test.tasks), *values)
    say(*(["", tests] if tests.row_count else []), "", *map(printable, found.notes))


def suggestion(found: "Suggestion", saved: Path | None) -> None:
    shares = new_table("source", ">share", ">95% interval", ">best tried")
    for name, share in found.shares.items():
        span = "{:.3f} to {:.3f}".format(*found.intervals[name])
        shares.add_row(printable(name), f"{share:.3f}", span, f"{found.best_tried[name]:.3f}")
    fits = new_table("regressor", ">held-out RMSE", ">Spearman", "")
    for name, fit in found.cross_validation.items():
        fits.add_row(
            name,
            format_cell(fit.rmse),
            format_cell(fit.spearman),
            "chosen" * (name == found.regressor),
        )
    low, high = map(format_cell, found.predicted_interval)
    say(
        shares,
        f"\nPredicted {printable(found.metric)}: {format_cell(found.predicted)} ({low} to {high}). "
        f"The best of {found.mixtures:,} mixtures tried has "
        f"{format_cell(found.best_tried_score)}.\n",
        fits,
        "",
        *(
            f"Row {number}: {format_cell(value)}"
            for number, value in enumerate(found.predictions, 1)
        ),
        *(
            f"{each.small} orders {each.accuracy:.0%} of {each.pairs:,} pair(s) "
            f"as {each.large} does."
            for each in found.decisions
        ),
        *map(printable, found.notes),
        *(
            f"Try next: {printable(', '.join(f'{name} {share:g}' for name, share in each.items()))}"
            for each in found.next_mixtures
        ),
        f"To confirm it: mixlab run {shlex.quote(str(saved))}"
        if saved
        else "This is a prediction. " * found.proposed
        + "`--write FILE` saves a study that would confirm it.",
    )


def exported(files: Sequence[str]) -> None:
    say(*files)
