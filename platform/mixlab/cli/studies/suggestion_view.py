"""Prints the result of `suggest` as text."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from mixlab.cli.views import printable, say, text_table
from mixlab.report.table import Cell, Table, format_cell

if TYPE_CHECKING:
    from mixlab.analysis.mixtures.suggestion import Suggestion, TargetFit


def _shares(found: "Suggestion") -> Table:
    present = found.present or {}
    rows = [
        [
            name,
            f"{found.shares.get(name, 0):.3f}",
            "{:.3f} to {:.3f}".format(*found.intervals.get(name, (0, 0))),
            f"{found.best_tried.get(name, 0):.3f}",
            f"{present.get(name, 0):.3f}" if present else None,
        ]
        for name in found.shares | {name: share for name, share in present.items() if share}
    ]
    return Table("", "", ["source", ">share", ">95% interval", ">best tried", ">present"], rows)


def _limit(target: "TargetFit") -> str:
    ends = {"at least": target.at_least, "at most": target.at_most}
    return ", ".join(f"{word} {format_cell(end)}" for word, end in ends.items() if end is not None)


def _targets(found: "Suggestion") -> Table:
    rows: list[list[Cell]] = [
        [
            *(each.metric, f"{each.weight:.3g}" if each.weight else None, _limit(each)),
            *(each.predicted, " to ".join(map(format_cell, each.predicted_interval))),
            *(each.best_tried, each.present),
        ]
        for each in found.targets
    ]
    columns = ["metric", ">weight", "limit", ">predicted", ">95% interval", ">best tried"]
    return Table("", "", [*columns, ">present"], rows if rows[1:] or rows[0][2] else [])


def _fits(found: "Suggestion") -> Table:
    """Return every regressor of a lone metric, or else the chosen one of each metric."""
    rows: list[list[Cell]] = []
    for target in found.targets:
        for name, fit in target.cross_validation.items():
            is_chosen = name == target.regressor
            if not found.targets[1:]:
                rows.append([None, name, fit.rmse, fit.spearman, "chosen" * is_chosen])
            elif is_chosen:
                rows.append([target.metric, name, fit.rmse, fit.spearman, None])
    if fit_of_sum := found.cross_validation.get("weighted"):
        rows.append(["weighted", None, fit_of_sum.rmse, fit_of_sum.spearman, None])
    return Table("", "", ["metric", "regressor", ">held-out RMSE", ">Spearman", ""], rows)


def _print(whole: Table) -> None:
    if (table := whole.without_blanks()).rows:
        say(text_table(table.columns, table.texts), "")


def print_suggestion(found: "Suggestion", saved: Path | None) -> None:
    scores = found.predicted, *found.predicted_interval, found.best_tried_score
    predicted, low, high, best = map(format_cell, scores)
    limited = any(map(_limit, found.targets))
    _print(_shares(found))
    say(
        f"Predicted {printable(found.metric)}: {predicted} ({low} to {high}). The best of "
        f"{found.mixtures:,} mixtures tried{', given the limits,' * limited} has {best}.\n"
    )
    _print(_targets(found))
    _print(_fits(found))
    for number, value in enumerate(found.predictions):
        parts = [
            f"{printable(t.metric)} {format_cell(t.predictions[number])}" for t in found.targets
        ]
        say(f"Row {number + 1}: {format_cell(value)}" + f" ({', '.join(parts)})" * bool(parts[1:]))
    say(*(printable(decision.sentence) for decision in found.decisions))
    say(*map(printable, found.notes))
    for mixture in found.next_mixtures:
        say("Try next: " + printable(", ".join(f"{name} {n:g}" for name, n in mixture.items())))
    if saved:
        say(f"To confirm it: mixlab run {shlex.quote(str(saved))}")
    else:
        caveat = "This is a prediction. " if found.proposed else ""
        say(f"{caveat}`--write FILE` saves a study that would confirm it.")
