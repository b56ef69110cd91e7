"""Ranks each arm's trials, for the terminal, the summaries, the report and exports."""

from collections.abc import Sequence
from typing import Any

from mixlab.analysis.design import format_setting
from mixlab.analysis.tuning import Trial, Tuning
from mixlab.report.table import Cell, Table
from mixlab.settings import format_count

TRIAL_COLUMNS = ("arm", "rank", "winner", "status", "metric", "score", "fraction", "tokens")


def tuned_paths(tuning: Tuning) -> list[str]:
    return list(dict.fromkeys(path for trial in tuning.trials for path in trial.values))


def is_winner(trial: Trial, tuning: Tuning) -> bool:
    return trial.values == tuning.chosen


def format_fraction(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def trial_records(tunings: Sequence[Tuning]) -> list[dict[str, Any]]:
    """Return TRIAL_COLUMNS and the settings of every trial. One without a score has no rank."""
    return [
        {"arm": tuning.arm, "rank": None if trial.score is None else rank}
        | {"winner": is_winner(trial, tuning), "status": trial.status, "metric": tuning.metric}
        | {"score": trial.score, "fraction": trial.fraction, "tokens": trial.tokens}
        | trial.values
        for tuning in tunings
        for rank, trial in enumerate(tuning.ranking, 1)
    ]


def _outcome(trial: Trial, tuning: Tuning) -> str:
    if not is_winner(trial, tuning):
        return "" if trial.status == "finished" else trial.status
    return "winner" + f", at the edge of {' and '.join(tuning.edges)}" * bool(tuning.edges)


def ranking_table(tuning: Tuning, limit: int | None = None) -> Table:
    """Return one arm's trials from best to worst. The note says what the `limit` left out."""
    paths, ranking = tuned_paths(tuning), tuning.ranking
    is_halved = any(trial.fraction < 1 for trial in ranking)
    rows: list[list[Cell]] = [
        [
            None if trial.score is None else rank,
            *(format_setting(trial.values[p]) if p in trial.values else None for p in paths),
            trial.score,
            format_fraction(trial.fraction) if is_halved else None,
            *(format_count(trial.tokens), _outcome(trial, tuning)),
        ]
        for rank, trial in enumerate(ranking[:limit], 1)
    ]
    notes = [f"A {'higher' if tuning.higher_is_better else 'lower'} score is better."]
    if is_halved:
        notes.append("Scores compare only at equal lengths, so longer trials rank first.")
    if tuning.chosen is None and any(trial.score is not None for trial in ranking):
        notes.append("No winner is named until the study has ended.")
    if rest := ranking[len(rows) :]:
        diverged = sum(trial.status == "diverged" for trial in rest)
        of_which = f", of which {diverged:,} diverged" * bool(diverged)
        notes.append(f"The report has {len(rest):,} more{of_which}.")
    columns = [">Rank", *(f">{path}" for path in paths), f">Validation {tuning.metric}"]
    columns += [">Length", ">Tokens", "Outcome"]
    return Table(f"Trials of {tuning.arm}", " ".join(notes), columns, rows).without_blanks()


def brief_rankings(tunings: Sequence[Tuning]) -> list[Table]:
    """Return the rankings for a terminal or a summary, with fewer rows the more arms there are."""
    return [ranking_table(tuning, max(3, min(16, 48 // len(tunings)))) for tuning in tunings]
