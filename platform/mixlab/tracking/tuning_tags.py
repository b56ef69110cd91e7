"""The tags that tell tuning trials from reported runs in MLflow, and that mark the winners."""

from mixlab.analysis.results import Results
from mixlab.planning.graph import Run

CHOSEN = {"mixlab.chosen": "true"}
"""The tag of the trials of a winning candidate, whose scores are too good to report."""


def tuning_tags(run: Run) -> dict[str, str]:
    tags = {"mixlab.role": "trial" if run.arm.role == "trial" else "reported"}
    if run.arm.role:
        tags["mixlab.tuned_arm"] = run.arm.candidate_for or run.arm.name
    return tags | ({"mixlab.winner": "true"} if run.arm.role == "winner" else {})


def chosen_trials(results: Results) -> set[tuple[str | None, str]]:
    """Return the tuned arm and the id of each trial run of the winning candidates."""
    return {
        (tuning.arm, run_id)
        for tuning in results.tuning
        for trial in tuning.trials
        if trial.values == tuning.chosen
        for run_id in trial.runs
    }
