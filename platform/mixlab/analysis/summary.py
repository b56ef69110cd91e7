"""A study's findings as Markdown, in which users' names stay text."""

from collections.abc import Iterable, Mapping

from mixlab.analysis.estimates import interval, signed
from mixlab.analysis.export import as_markdown, plain
from mixlab.analysis.results import Results
from mixlab.analysis.table import Table
from mixlab.evals.metrics import headline

MAX_ROWS = 200


def _table(heading: list[str], rows: Iterable[list[str]]) -> str:
    rows = list(rows)
    table = as_markdown(Table("", "", heading, rows[:MAX_ROWS])).rstrip()
    return table + ("\n\nThe report has the rest." if len(rows) > MAX_ROWS else "")


def summary(results: Results, links: Mapping[str, str]) -> str:
    parts = [
        f"### Study {plain(results.name)}, revision {results.revision}: {results.status}",
        " · ".join([*(f"[{label}]({url})" for label, url in links.items()), f"id `{results.id}`"]),
    ]
    metrics = dict.fromkeys(headline(results.metrics))
    parts += map(plain, results.findings)
    if results.effects:
        heading = ["metric", "arm", "baseline", "difference", "95% interval", "verdict"]
        rows = (
            [
                *(effect.metric, effect.arm, effect.baseline),
                signed(effect.difference),
                interval(effect),
                effect.verdict + (f" ({cause})" if (cause := effect.withheld_because) else ""),
            ]
            for effect in results.effects
            if effect.metric in metrics
        )
        parts.append(_table(heading, rows))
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
    return "\n\n".join([*parts, *map(plain, results.notes[:MAX_ROWS])])
