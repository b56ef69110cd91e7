"""Compares the arms in a user's table that has the columns `arm` and `seed`, and metrics."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mixlab.analysis.comparison import Comparison, compare_arms
from mixlab.analysis.design import DesignPoint, as_number
from mixlab.analysis.estimates import BLANK, DIVERGED, FAILED, UNFINISHED, Score, Seed
from mixlab.analysis.findings import dropped_seed_notes, lost_runs, pooling_notes, write_findings
from mixlab.analysis.metric_names import is_share_of_items, parse_companion_column
from mixlab.analysis.results import SIZES, TIMES
from mixlab.analysis.verdicts import Analysis
from mixlab.data.reading.numeric_table import (
    FirstSpellings,
    NumericTable,
    name_key,
    read_numeric_table,
)
from mixlab.errors import InputError, hint
from mixlab.evals.metrics import outcome_metrics, principal_metrics, suites

_MISSING_WORDS = {
    DIVERGED: r"diverged|[-+\u2212]?(nan|inf|infinity)",
    FAILED: r"failed|crashed",
    UNFINISHED: r"queued|running|cancell?ed|killed",
}
_SUMMARIES = ("mean", "average", "avg", "median", "std", "stdev", "sd", "total", "sum")
ITEMS = 1000
"""The assumed number of items in a task that gives neither its size nor its standard error."""


def _natural_key(name: str) -> list[tuple[float, str]]:
    """Return a natural sort key, under which `lr=2` comes before `lr=10`."""
    parts = re.split(r"(\d+\.?\d*(?:e-?\d+)?)", name)
    return [(float(part) if n % 2 else 0, part) for n, part in enumerate(parts)]


def _column(sheet: NumericTable, name: str) -> str:
    if (found := sheet.find(name)) is None:
        raise InputError(f"{sheet.label} has no column '{name}'. {hint(name, sheet.columns)}")
    return found


def parse_seed(text: str, where: str, spelled: FirstSpellings) -> Seed:
    if name_key(text) in _SUMMARIES:
        raise InputError(f"{where}: the seed {text!r} sums up other rows. Delete the row.")
    whole = re.fullmatch(r"(-?\d{1,30})([.,]0+)?", text)
    return int(whole[1]) if whole else spelled(text)


def _rows_by_run(sheet: NumericTable) -> dict[str, dict[Seed, int]]:
    """Return each run's row number, by arm and seed."""
    found: dict[str, dict[Seed, int]] = {}
    arms, seeds = (sheet.columns[_column(sheet, name)] for name in ("arm", "seed"))
    arm_called, seed_called = FirstSpellings(), FirstSpellings()
    for place, (arm, text) in enumerate(zip(arms, seeds, strict=True)):
        where = f"{sheet.label}, line {sheet.lines[place]}"
        if not (arm and text):
            raise InputError(f"{where}: the {'seed' if arm else 'arm'} is empty. Fill it in.")
        seed = parse_seed(text, where, seed_called)
        if (first := found.setdefault(arm_called(arm), {}).setdefault(seed, place)) != place:
            alike = f" Case and spacing do not set it apart from {arms[first]!r}."
            raise InputError(
                f"{where}: the arm {arm!r} has seed {seed} on line {sheet.lines[first]} too. "
                "Keep one, or give it a seed of its own." + alike * (arms[first] != arm)
            )
    return found


def _point(
    sheet: NumericTable,
    arm: str,
    places: Sequence[int],
    settings: Mapping[str, Sequence[float] | None],
    spelled: FirstSpellings,
) -> DesignPoint:
    """Return an arm's design point, from its settings' columns or else `key=value` in its name."""
    if not settings:
        words = [word.partition("=") for word in re.sub(r"\s*=\s*", "=", arm).split()]
        group = spelled(" ".join(key for key, equals, _ in words if not equals))
        named = {spelled(key): spelled(value) for key, equals, value in words if equals}
        return DesignPoint(arm, group or None, named)
    varied: dict[str, object] = {}
    for setting, numbers in settings.items():
        cells = sheet.columns[setting]
        values = {
            spelled(cells[n]) if not numbers or as_number(numbers[n]) is None else numbers[n]
            for n in places
        }
        if len(values) > 1:
            raise InputError(
                f"{sheet.label}: the arm {arm!r} has several values of {setting}. Give each an arm "
                "of its own."
            )
        varied[setting] = values.pop()
    return DesignPoint(arm, None, varied)


def parse_missing_reason(cell: str) -> str | None:
    """Return the reason for a missing score that a cell or a status names, if it names one."""
    return next((k for k, words in _MISSING_WORDS.items() if re.fullmatch(words, cell, re.I)), None)


def _run_descriptions(sheet: NumericTable) -> list[str]:
    """Return the columns of settings, sizes and times, if the table is a study's exported runs."""
    names = list(sheet.columns)
    if "status" not in names or SIZES[0] not in names:
        return []
    start, sizes = names.index("status") + 1, names.index(SIZES[0])
    end = sizes + len(SIZES)
    times = [name for name in TIMES if name in names[end : end + len(TIMES)]]
    return [*names[start:end], *times] if tuple(names[sizes:end]) == SIZES else []


class ScoreColumns:
    """A table's metrics, and the columns that give their standard errors and chance levels."""

    def __init__(
        self, sheet: NumericTable, but: Iterable[str], chance: Mapping[str, float]
    ) -> None:
        self.sheet, status = sheet, sheet.find("status") or sheet.find("state")
        self.statuses = sheet.columns[status] if status else [""] * len(sheet.lines)
        known = {*but, status, *map(sheet.find, ("arm", "seed", "index", "id"))}
        known.update(_run_descriptions(sheet))
        columns = {name: sheet.numbers(name) for name in sheet.columns if name not in known}
        self.numbers = {name: own for name, own in columns.items() if own}
        self.texts = [name for name in columns if name not in self.numbers]
        self.metrics: list[str] = []
        self.beside: dict[tuple[str, str], Sequence[float]] = {}
        self.unused: list[str] = []
        for name, values in self.numbers.items():
            match parse_companion_column(
                name, sheet.find, self.metrics[-1] if self.metrics else None
            ):
                case None:
                    self.metrics.append(name)
                case (str(metric), "stderr" | "chance" as what):
                    self.beside[metric, what] = values
                case _:
                    self.unused.append(name)
        for name, level in chance.items():
            self.beside[self.metric(name), "chance"] = [level] * len(sheet.lines)

    def metric(self, name: str) -> str:
        if (column := self.sheet.find(name)) is None or column not in self.metrics:
            message = f"{self.sheet.label} has no metric '{name}'. {hint(name, self.metrics)}"
            raise InputError(message)
        return column

    def score(self, metric: str, place: int) -> Score:
        value, lost = self.numbers[metric][place], parse_missing_reason(self.statuses[place])
        if lost == DIVERGED or not math.isfinite(value):
            return Score(
                math.nan, lost=parse_missing_reason(self.sheet.columns[metric][place]) or lost
            )

        def first(*columns: Sequence[float] | None) -> float | None:
            return next((own[place] for own in columns if own and math.isfinite(own[place])), None)

        # A study's exported runs have these for a whole task.
        plain = metric.removesuffix("_norm") if metric.endswith("/accuracy_norm") else metric
        task = plain.removesuffix("accuracy") if plain.endswith("/accuracy") else None
        guess, items = (
            self.numbers.get(f"{task}{n}") if task else None for n in ("chance", "scored")
        )
        error = first(self.beside.get((metric, "stderr")), self.beside.get((plain, "stderr")))
        chance, step = first(self.beside.get((metric, "chance")), guess), None
        if is_share_of_items(metric):
            whole = 100 if value > 1 else 1
            step = whole / (first(items) or ITEMS)
            if error and 0 < value < whole and not items:
                step = whole * error**2 / (value * (whole - value))
        return Score(value, error=error, chance=chance, step=step)

    def arm_scores(self, places: Mapping[Seed, int]) -> dict[Seed, dict[str, Score]]:
        """Return one arm's scores by seed and metric, given the row of each seed."""
        runs = {seed: {m: self.score(m, n) for m in self.metrics} for seed, n in places.items()}
        ended = [run for run in runs.values() if any(math.isfinite(s.value) for s in run.values())]
        for metric in self.metrics:
            if any(math.isfinite(run[metric].value) for run in runs.values()):
                # pandas saves NaN as an empty cell, so many of those may hide divergence.
                blank = [
                    r
                    for r in runs.values()
                    if not (math.isfinite(r[metric].value) or r[metric].lost)
                ]
                for run in blank if len(blank) >= max(2, len(runs) / 3) else ():
                    run[metric] = Score(math.nan, lost=BLANK)
            elif len(ended) == len(runs) and {
                self.sheet.columns[metric][n].casefold() for n in places.values()
            } == {"nan"}:  # This metric does not apply to the arm.
                for run in ended:
                    run[metric] = Score(math.nan)
        return runs


def compare_table(
    path: Path,
    baseline: str | None = None,
    settings: Sequence[str] = (),
    chance: Mapping[str, float] | None = None,
    primary: Sequence[str] = (),
    decimal: str | None = None,
    analysis: Analysis | None = None,
) -> Comparison:
    """Read a table of scores and return the same statistics that a study gets."""
    sheet = read_numeric_table(path, ("arm", "seed"), decimal)
    places, names = _rows_by_run(sheet), [_column(sheet, name) for name in settings]
    wanted = baseline or next(iter(places))
    if not (baseline := next((a for a in places if name_key(a) == name_key(wanted)), None)):
        raise InputError(f"{path} has no arm '{wanted}'. {hint(wanted, places)}")
    if len(places) < 2:
        raise InputError(f"{path} has only the arm {baseline!r}. A comparison takes two.")
    columns = ScoreColumns(sheet, names, chance or {})
    if not (metrics := columns.metrics):
        raise InputError(f"{path} has no column of numbers beside `arm` and `seed`. Add a metric.")
    main = [columns.metric(name) for name in primary]
    if analysis:
        within = {columns.metric(name): margin for name, margin in analysis.within.items()}
        for name in sorted(within.keys() - outcome_metrics(metrics)):
            raise InputError(f"{path}: '{name}' is not a result, so it takes no margin. Remove it.")
        analysis = analysis.model_copy(update={"within": within})

    arms = [baseline, *sorted(places.keys() - {baseline}, key=_natural_key)]
    scores = {arm: columns.arm_scores(places[arm]) for arm in arms}
    varied, spelled = {name: sheet.numbers(name) for name in names}, FirstSpellings()
    points = [_point(sheet, arm, [*places[arm].values()], varied, spelled) for arm in arms]
    together = suites(metrics) or {"the table": metrics}
    found = compare_arms(scores, dict.fromkeys(arms[1:], baseline), points, together, analysis)
    main = main or found.with_margins(principal_metrics(metrics))
    losses = {
        arm: [next(filter(None, (run[m].lost for m in main)), None) for run in runs.values()]
        for arm, runs in scores.items()
    }
    found.findings = lost_runs(losses) + write_findings(found, main, of_suites=not primary)
    found.notes += dropped_seed_notes(found)
    found.notes += pooling_notes(found, found.with_margins([*main, *principal_metrics(metrics)]))
    if columns.texts:
        found.notes.append(f"Columns of text were left out: {', '.join(columns.texts)}.")
    if columns.unused:
        found.notes.append(f"Columns of spreads were left out: {', '.join(columns.unused)}.")
    return found
