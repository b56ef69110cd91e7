"""Reads a user's table of runs at several sizes, and a table of the runs to predict."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mixlab.analysis.metric_names import find_metric, higher_is_better
from mixlab.analysis.scaling.forecast import RunSize, ScalingRuns
from mixlab.analysis.score_table import ScoreColumns, parse_seed
from mixlab.data.reading.numeric_table import (
    FirstSpellings,
    NumericTable,
    name_key,
    read_numeric_table,
)
from mixlab.errors import InputError, hint
from mixlab.settings import MAX_COUNT

COUNTS = ("parameters", "tokens")
LEAST_COUNT = 1000
"""A smaller count is in a unit that the table does not name, such as millions."""
_UNITS = {"k": 1e3, "m": 1e6, "b": 1e9, "bn": 1e9, "g": 1e9, "t": 1e12}
_UNITS |= {"thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_WITH_UNIT = re.compile(rf"(.*\d)\s*({'|'.join(_UNITS)})", re.IGNORECASE)


def _read(
    path: Path, required: Sequence[str], decimal: str | None
) -> tuple[NumericTable, list[tuple[int, int]]]:
    """Return a table, and each row's parameters and tokens.

    A unit is taken off before any number is read, so that `1,4B` also shows the decimal mark.
    """
    written = read_numeric_table(path, required, decimal)
    columns, units = dict(written.columns), {}
    for name in filter(None, map(written.find, COUNTS)):
        cells = [re.sub(r"(?<=\d)[_'\u2019](?=\d{3})", "", cell) for cell in columns[name]]
        matches = [_WITH_UNIT.fullmatch(cell) for cell in cells]
        columns[name] = [m[1] if m else cell for m, cell in zip(matches, cells, strict=True)]
        units[name] = [_UNITS[m[2].lower()] if m else 1 for m in matches]
    sheet, counts = replace(written, columns=columns), defaultdict(list)
    for name, own in units.items():
        numbers = sheet.numbers(name) or [0.0] * len(own)
        for place, (number, unit) in enumerate(zip(numbers, own, strict=True)):
            if not LEAST_COUNT <= number * unit <= MAX_COUNT:
                raise InputError(
                    f"{path}, line {sheet.lines[place]}: {name} is "
                    f"{written.columns[name][place]!r:.60}, which is not a count from 1,000 to "
                    "1e15. Write it in full or with its unit, like 150M, 1.4B or 2e9."
                )
            counts[name].append(round(number * unit))
    return sheet, list(zip(*counts.values(), strict=True))


def _arms(sheet: NumericTable) -> list[str]:
    cells = sheet.columns[sheet.find("arm") or ""]
    for line in (line for line, arm in zip(sheet.lines, cells, strict=True) if not arm):
        raise InputError(f"{sheet.label}, line {line}: the arm is empty. Fill it in.")
    return list(map(FirstSpellings(), cells))


def choose_loss(
    asked: str | None, metrics: Sequence[str], losses: Sequence[str], rising: Sequence[str]
) -> tuple[str, list[str]]:
    """Return the metric to fit and any note on that choice.

    `losses` has the metrics that are known to be losses, and `rising` those that are known not to.
    """
    if asked is None and not losses and len(metrics) != 1:
        advice = f"Name one with --metric: {', '.join(metrics)}." if metrics else "Add one."
        raise InputError(f"no metric is known to be a loss. {advice}")
    metric = (losses or metrics)[0] if asked is None else find_metric(asked, metrics)
    if metric in rising:
        raise InputError(
            f"a law describes a loss that falls with compute, and {metric} is not one. Choose a "
            "metric such as bits per byte with --metric."
        )
    others = ", ".join(losses[1:]) if asked is None else ""
    return metric, [f"The laws are of {metric}. --metric chooses another: {others}."] * bool(others)


def read_run_table(path: Path, metric: str | None, decimal: str | None) -> ScalingRuns:
    """Read the columns `arm`, `parameters`, `tokens`, any `seed`, and one metric."""
    sheet, counts = _read(path, ("arm", *COUNTS), decimal)
    runs = [RunSize(arm, *own) for arm, own in zip(_arms(sheet), counts, strict=True)]
    if column := sheet.find("seed"):
        lines: dict[object, int] = {}
        spelled = FirstSpellings()
        for run, text, line in zip(runs, sheet.columns[column], sheet.lines, strict=True):
            seed = parse_seed(text, f"{path}, line {line}", spelled)
            if text and (first := lines.setdefault((run, seed), line)) != line:
                raise InputError(
                    f"{path}, line {line}: {run} has seed {seed} on line {first} too. Keep one, "
                    "or give it a seed of its own."
                )
    columns = ScoreColumns(sheet, filter(None, map(sheet.find, COUNTS)), {})
    losses, rising = (
        [name for name in columns.metrics if higher_is_better(name) is higher]
        for higher in (False, True)
    )
    metric, notes = choose_loss(metric, columns.metrics, losses, rising)
    scores = defaultdict(list)
    for place, run in enumerate(runs):
        scores[run].append(columns.score(metric, place))
    if repeats := 0 if column else len(runs) - len(scores):
        notes.append(f"{repeats:,} row(s) repeat an arm's size and tokens, and count as its seeds.")
    return ScalingRuns(metric, scores, notes)


def read_asked_runs(path: Path, arms: Sequence[str], decimal: str | None) -> list[RunSize]:
    """Read the runs to predict. Without a column `arm`, each row is asked of every arm."""
    sheet, counts = _read(path, COUNTS, decimal)
    if not sheet.find("arm"):
        return [RunSize(arm, *own) for own in counts for arm in arms]
    known, asked = {name_key(arm): arm for arm in arms}, []
    for arm, own, line in zip(_arms(sheet), counts, sheet.lines, strict=True):
        if name_key(arm) not in known:
            raise InputError(f"{path}, line {line}: there is no arm {arm!r}. {hint(arm, arms)}")
        asked.append(RunSize(arm if arm in arms else known[name_key(arm)], *own))
    return asked
