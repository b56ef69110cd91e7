"""Lists a study's other revisions and failed attempts, so that a report cannot hide them."""

from sqlalchemy import select

from mixlab.evals.metrics import principal_metrics
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import AttemptRow, StepRow, StudyRow
from mixlab.lineage.results import runs_of
from mixlab.lineage.scores import scores_of
from mixlab.report.table import Cell, Table


def history_tables(study_id: str) -> dict[str, Table]:
    """Return the two tables, by the name of the file that each is exported to."""
    with transaction(write=False) as session:
        named = StudyRow.name == session.get_one(StudyRow, study_id).name
        others = select(StudyRow).where(named, StudyRow.id != study_id).order_by(StudyRow.revision)
        runs = [
            (study, run, scores_of(run))
            for study in session.scalars(others).all()
            for run in runs_of(session, study)
        ]
        attempts = session.execute(
            select(StudyRow.revision, StepRow.label, AttemptRow.status, AttemptRow.error)
            .join(StudyRow, StudyRow.id == AttemptRow.study_id)
            .join(StepRow, StepRow.key == AttemptRow.step_key)
            .where(named, AttemptRow.status.in_(("failed", "cancelled")))
            .order_by(AttemptRow.started_at, AttemptRow.id)
        ).all()
    metrics = principal_metrics(metric for *_, scores in runs for metric in scores)
    rows: list[list[Cell]] = [
        [
            *(study.revision, study.scale, run.name, run.status, run.id, run.error),
            *(scores[metric].value if metric in scores else None for metric in metrics),
        ]
        for study, run, scores in runs
    ]
    return {
        "other-revisions": Table(
            "Runs of other revisions",
            "None of these counts in the statistics above, unless a run above has its id.",
            [">Revision", "Scale", "Run", "Status", "Id", "Error", *(f">{m}" for m in metrics)],
            rows,
        ),
        "failed-attempts": Table(
            "Attempts that did not finish",
            "Of any step, in any revision. A later attempt may have finished it.",
            [">Revision", "Step", "Status", "Error"],
            [list(attempt) for attempt in attempts],
        ),
    }
