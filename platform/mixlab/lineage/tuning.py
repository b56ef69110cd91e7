"""Reads what tuning tried and chose from a revision's recorded runs, without replaying a search."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from mixlab.analysis.design import as_number, format_setting
from mixlab.analysis.estimates import Score
from mixlab.analysis.tuning import Criterion, Trial, TunedRange, Tuning
from mixlab.evals.metrics import is_for_tuning
from mixlab.lineage.db.tables import RunRow

_ENDED = ("finished", "diverged")
MAX_EDGES = 6


def is_trial(run: RunRow) -> bool:
    return run.design.get("role") == "trial"


def _values(run: RunRow) -> dict[str, Any]:
    return {path: run.arm[path] for path in run.design["tuned"]}


def _fraction(run: RunRow) -> float:
    return float(run.design.get("fraction", 1))


def _first_release_criterion(run: RunRow, runs: Sequence[RunRow]) -> Criterion:
    """Return how a run was judged when every candidate still ran on the study's own seeds."""
    metrics = [step.metric for step in run.steps if step.metric and is_for_tuning(step.metric)]
    weights = {name: n for name in metrics if (n := run.tokens.get(name.rpartition("/")[2]))}
    ranges = {
        path: TunedRange(choices=[*{repr(r.arm[path]): r.arm[path] for r in runs}.values()])
        for path in run.design["tuned"]
    }
    return Criterion(metric="bpb", higher_is_better=False, weights=weights, ranges=ranges)


def _with_scale(values: TunedRange) -> TunedRange:
    """Mark choices as logarithmic if they are positive numbers that span a factor of ten."""
    numbers = [as_number(choice) or 0 for choice in values.choices or [0]]
    return values.model_copy(update={"log": values.log or 0 < 10 * min(numbers) <= max(numbers)})


class RecordedTuning:
    """The tuning of one revision's arms. It has no choice until the last round has ended."""

    def __init__(
        self, rows: Sequence[RunRow], scores_of: Callable[[RunRow], Mapping[str, Score]]
    ) -> None:
        self._scores_of = scores_of
        by_arm = defaultdict(list)
        for row in (row for row in rows if row.design["candidate_for"]):
            by_arm[row.design["candidate_for"]].append(row)
        left = sum(row.status not in _ENDED for row in rows)
        later = max((row.design.get("later_runs", 0) for row in rows), default=0)
        self.unfinished: str | None = None
        if by_arm and (left or later):
            more = f", and up to {later:,} more will follow" if later else ""
            self.unfinished = (
                f"Tuning is unfinished: {left:,} of {len(rows):,} runs have not come to an end"
                f"{more}. There is no choice, and so no comparison, until all have."
            )
        self.arms = [self._read(name, own) for name, own in by_arm.items()]

    def _read(self, arm: str, rows: Sequence[RunRow]) -> Tuning:
        candidates: dict[str, list[RunRow]] = defaultdict(list)
        for row in (row for row in rows if row.design.get("role") != "winner"):
            candidates[repr(_values(row))].append(row)
        if stored := rows[0].design.get("criterion"):
            criterion = Criterion.model_validate(stored)
            trials = [self._trial(own, criterion) for own in candidates.values()]
        else:
            criterion = _first_release_criterion(rows[0], rows)
            trials = [
                self._trial(own, _first_release_criterion(own[0], ()))
                for own in candidates.values()
            ]
        found = Tuning(
            arm=arm,
            chosen=None,
            trials=trials,
            metric=criterion.metric,
            higher_is_better=criterion.higher_is_better,
            ranges={path: _with_scale(values) for path, values in criterion.ranges.items()},
        )
        winner = [row for row in rows if row.design.get("role") == "winner"]
        if not stored:
            winner = candidates[repr(found.ranking[0].values)]
        if self.unfinished or not winner:
            return found
        found.arm_name, found.runs = winner[0].arm_name, [row.id for row in winner]
        if found.ranking[0].score is not None:
            found.chosen = _values(winner[0])
        for path, value in (found.chosen or {}).items():
            if found.ranges[path].is_at_edge(value, [t.values.get(path) for t in trials]):
                found.edges.append(path)
        return found

    def _trial(self, rows: Sequence[RunRow], criterion: Criterion) -> Trial:
        fraction, statuses = max(map(_fraction, rows)), {row.status for row in rows}
        trial = Trial(
            values=_values(rows[0]),
            score=None,
            tokens=sum(sum(row.tokens.values()) for row in rows),
            fraction=fraction,
            runs=[row.id for row in rows],
        )
        if statuses == {"finished"}:
            longest = (self._scores_of(row) for row in rows if _fraction(row) == fraction)
            scores = [criterion.score({m: s.value for m, s in own.items()}) for own in longest]
            trial.score = None if None in scores else fmean(score or 0 for score in scores)
        if "diverged" in statuses or (statuses == {"finished"} and trial.score is None):
            trial.status = "diverged"
        elif statuses != {"finished"}:
            trial.status = "failed" if any(row.error for row in rows) else "unfinished"
        return trial

    def notes(self) -> list[str]:
        """Return a sentence for each arm that had a choice, which says what it chose."""
        notes = []
        for each in (each for each in self.arms if each.chosen and each.trials[1:]):
            notes.append(f"Tuning chose {each.arm_name}, of {len(each.trials)} candidates.")
            if lost := sum(trial.status == "diverged" for trial in each.trials):
                notes[-1] += f" {lost} diverged."
            for path in each.edges:
                space = "grid" if each.ranges[path].choices else "range"
                notes[-1] += f" Its {path} is at the edge of the {space}."
        return notes

    def findings(self) -> list[str]:
        """Return what keeps an arm from being compared at its best."""
        lost = [each.arm for each in self.arms if each.chosen is None]
        found = [f"Every candidate for {arm} diverged. Change its `tune`." for arm in lost]
        edges = [
            f"{path} = {format_setting(each.chosen[path])} for {each.arm}"
            for each in self.arms
            for path in each.edges
            if each.chosen
        ]
        if edges:
            more = f", and {len(edges) - MAX_EDGES} more" if edges[MAX_EDGES:] else ""
            found.append(
                f"Tuning chose a value at the edge of its range: {', '.join(edges[:MAX_EDGES])}"
                f"{more}. A better one may lie beyond, so widen the range."
            )
        return found
