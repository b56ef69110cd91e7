"""A study's findings as Markdown, in which users' names stay text."""

import re
from collections.abc import Iterable, Mapping

from mixlab.analysis.results import Results, interval

MAX_ROWS = 200


def plain(text: str) -> str:
    """Character references mean the same in every dialect, and in a table's cell."""
    special = r"[\\`*_\[\]<>|~&$#!@\n\r]|:(?=//)|(?<=www)\."
    return re.sub(special, lambda match: f"&#{ord(match[0])};", text)


def _table(heading: list[str], rows: Iterable[list[str]]) -> str:
    rows = list(rows)
    lines = [heading, ["---"] * len(heading), *rows[:MAX_ROWS]]
    table = "\n".join(f"| {' | '.join(map(plain, line))} |" for line in lines)
    return table + ("\n\nThe report has the rest." if len(rows) > MAX_ROWS else "")


def summary(results: Results, links: Mapping[str, str]) -> str:
    parts = [
        f"### Study {plain(results.name)}, revision {results.revision}: {results.status}",
        " · ".join([*(f"[{label}]({url})" for label, url in links.items()), f"id `{results.id}`"]),
    ]
    if results.effects:
        heading = ["metric", "arm", "baseline", "difference", "95% interval", "verdict"]
        rows = (
            [
                *(effect.metric, effect.arm, effect.baseline),
                "" if effect.difference is None else f"{effect.difference:+.4f}",
                *(interval(effect), effect.verdict),
            ]
            for effect in results.effects
        )
        parts.append(_table(heading, rows))
    elif results.runs:
        metrics = results.metrics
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
