"""Reads data mixtures and their scores from a user's tables."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mixlab.analysis.estimates import DIVERGED
from mixlab.analysis.metric_names import parse_companion_column
from mixlab.analysis.mixtures.fits import MixtureScores
from mixlab.analysis.mixtures.regressors import Floats
from mixlab.analysis.score_table import parse_missing_reason
from mixlab.data.reading.numeric_table import (
    FirstSpellings,
    NumericTable,
    read_numeric_table,
)
from mixlab.errors import InputError

KEYS = ("index", "id", "run", "run_id", "name", "arm", "mixture")
TOLERANCE = 0.03
"""How far a row's shares may sum from 1, since tables often round them."""


def _numeric_columns(sheet: NumericTable, but: Iterable[str] = ()) -> dict[str, list[float]]:
    left_out = {*but, *map(sheet.find, (*KEYS, "seed"))}
    columns = {name: sheet.numbers(name) for name in sheet.columns if name not in left_out}
    return {name: numbers for name, numbers in columns.items() if numbers}


def _shares(sheet: NumericTable, columns: Sequence[Sequence[float]]) -> Floats:
    """Return the shares as [rows, sources], normalized.

    They may be percentages, and a blank is 0.
    """
    shares = np.nan_to_num(np.array(columns).T, posinf=-1, neginf=-1)
    sums = shares.sum(1)
    whole = 100 if np.median(sums) > 10 else 1
    for row in np.flatnonzero((shares < 0).any(1) | (abs(sums / whole - 1) > TOLERANCE)):
        cause = (
            "a share is negative" if shares[row].min() < 0 else f"the shares sum to {sums[row]:.4g}"
        )
        raise InputError(
            f"{sheet.label}, line {sheet.lines[row]}: {cause}. Give each source a column of shares "
            f"that sum to 1, and call a column that names the runs `{KEYS[0]}`."
        )
    return np.asarray(shares / sums[:, None])


def _match_rows(
    mixtures: NumericTable, losses: NumericTable
) -> tuple[list[int], list[int], list[str]]:
    """Return the matching row numbers of both tables, and notes on rows without a partner."""
    key = next((key for key in KEYS if mixtures.find(key) and losses.find(key)), None)
    if key is None or mixtures == losses:
        if (count := len(mixtures.lines)) != len(losses.lines):
            raise InputError(
                f"{mixtures.label} has {count:,} rows, and {losses.label} {len(losses.lines):,}. "
                f"Give both a column `{KEYS[0]}` that names the runs."
            )
        notes = (
            [] if mixtures == losses else ["No column names the runs, so rows go by their order."]
        )
        return [*range(count)], [*range(count)], notes
    spelled = FirstSpellings()
    ours, theirs = ([*map(spelled, s.columns[s.find(key) or key])] for s in (mixtures, losses))
    if twice := [name for name, count in Counter(ours).items() if count > 1]:
        raise InputError(f"{mixtures.label}: two rows have the {key} {twice[0]!r}. Keep one.")
    places = {name: place for place, name in enumerate(ours)}
    scored = [place for place, name in enumerate(theirs) if name in places]
    lone = len(places.keys() ^ set(theirs))
    notes = [f"{lone:,} value(s) of `{key}` are in only one table, and were left out."] * bool(lone)
    return [places[theirs[place]] for place in scored], scored, notes


class MixtureTables:
    """A table of mixtures and a table of their scores.

    A mixture may have several rows of scores, and both paths may name the same table.
    """

    def __init__(self, mixtures: Path, losses: Path, decimal: str | None = None) -> None:
        self._mixtures = read_numeric_table(mixtures, (), decimal)
        self._losses = losses_table = read_numeric_table(losses, (), decimal)
        self._scores = _numeric_columns(losses_table)
        self.metrics = [
            name
            for name in self._scores
            if not parse_companion_column(name, losses_table.find, None)
        ]

    def read(self, metrics: Sequence[str]) -> MixtureScores:
        """Return the mixtures with their scores in these metrics."""
        mixtures, losses = self._mixtures, self._losses
        shares = _numeric_columns(mixtures, but=[mixtures.find(name) or name for name in metrics])
        if len(shares) < 2:
            raise InputError(
                f"{mixtures.label} needs a column of shares for each of two or more sources."
            )
        ours, theirs, notes = _match_rows(mixtures, losses)
        table, scores = _shares(mixtures, [*shares.values()]), {}
        for metric in metrics:
            diverged = [parse_missing_reason(cell) == DIVERGED for cell in losses.columns[metric]]
            scores[metric] = np.where(diverged, np.inf, self._scores[metric])[theirs]
        return MixtureScores([*shares], table[ours], scores, notes)


def read_mixtures(path: Path, sources: Sequence[str], decimal: str | None = None) -> Floats:
    """Read a table of mixtures, with its columns put in the order of `sources`."""
    sheet = read_numeric_table(path, (), decimal)
    numeric = _numeric_columns(sheet)
    columns = {n: numeric[own] for n in sources if (own := sheet.find(n) or n) in numeric}
    for name in (name for name in sources if name not in columns):
        raise InputError(f"{path} has no column of numbers for the source '{name}'. Add one.")
    return _shares(sheet, [columns[name] for name in sources])
