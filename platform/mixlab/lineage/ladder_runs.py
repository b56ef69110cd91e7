"""Reads a recorded ladder as the runs that a scaling law is fitted to."""

import math

from mixlab.analysis.effects import list_metrics
from mixlab.analysis.estimates import Score
from mixlab.analysis.metric_names import study_directions
from mixlab.analysis.scaling.forecast import RunSize, ScalingRuns
from mixlab.analysis.scaling.run_table import choose_loss
from mixlab.errors import InputError
from mixlab.lineage.results import read_scores
from mixlab.lineage.scores import StudyScores


def read_ladder_runs(study_id: str, asked: str | None) -> ScalingRuns:
    return ladder_runs(read_scores(study_id), asked)


def ladder_runs(study: StudyScores, asked: str | None) -> ScalingRuns:
    """Return a ladder's scores on the metric that is asked for, or else on its first loss."""
    if study.unfinished_tuning:
        raise InputError(f"{study.unfinished_tuning} Run the study to its end.")
    if not study.ladder:
        raise InputError(
            "this study has no `ladder`. Add one, such as `ladder: {sizes: [25k, 100k, tiny, "
            "500k]}`, and run it again. Or name a table of arm, parameters, tokens and losses."
        )
    scores, rows = study.comparable_scores, list(study.chosen.values())
    if not (directions := study_directions(list_metrics(scores))):
        raise InputError("no run of this study has a score. Run it to its end.")
    primary = [name for name in rows[0].design["primary"] if name in directions]
    known = [name for name in directions if not name.endswith("/cache_bytes")]
    losses = [name for name in dict.fromkeys([*primary, *known]) if directions[name] is False]
    rising = [name for name, higher in directions.items() if higher]
    metric, notes = choose_loss(asked, [*directions], losses, rising)
    found: dict[RunSize, list[Score]] = {}
    for row in rows:
        ladder, runs = row.design["ladder"], scores[row.arm_name].values()
        run = RunSize(ladder["variant"], ladder["parameters"], sum(row.tokens.values()))
        if own := [each[metric] for each in runs if metric in each]:
            found[run] = own
    for arm in dict.fromkeys(run.arm for run in found):
        own = [score for run in found if run.arm == arm for score in found[run]]
        if len({score.basis for score in own if math.isfinite(score.value)}) > 1:
            raise InputError(f"{arm}'s {metric} was scored on different text. Choose another.")
    notes.append("Parameters are counted without the embeddings, as the ladder counts them.")
    return ScalingRuns(metric, found, notes)
