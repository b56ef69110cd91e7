"""Makes MLflow and Prefect tell the truth about a study whose own process could not."""

import os

from mixlab.analysis.results import Results
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import StudyRow
from mixlab.planning.plan import Plan
from mixlab.tracking.mlflow_logger import MlflowLogger, tracking_digest
from mixlab.tracking.tracker import Tracker


def reconcile(results: Results, plan: Plan | None) -> str | None:
    """The caller holds the study's lock. Returns why MLflow is still behind, if it is.

    Without the plan, MLflow's runs are only ended, and not filled in.
    """
    with transaction(write=False) as session:
        flow_run = session.get_one(StudyRow, results.id).flow_run_id
    # A Prefect server that was the study's own has gone with it. The next one does this.
    if ending := flow_run and os.environ.get("PREFECT_API_URL"):
        from mixlab.flows.flow_runs import end_flow_run

        assert flow_run
        end_flow_run(flow_run, results.status, results.error)
    if plan:
        mirror = MlflowLogger(plan, results.id, results.revision)
        mirror.close(results)
        if mirror.failure:
            return mirror.failure
    else:
        Tracker(results.name).end_unfinished_runs(
            "cancelled" if results.status == "cancelled" else "failed"
        )
    with transaction() as session:
        row = session.get_one(StudyRow, results.id)
        row.tracked = tracking_digest(plan) if plan else None
        row.flow_run_id = None if ending else flow_run
    return None
